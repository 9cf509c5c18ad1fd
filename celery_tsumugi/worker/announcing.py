"""Does in a pool process what the main process does before and after a task: events, signals, logs.

That is for a carried node, of which the main process never hears, and for the end of a message's
own node if that cannot wait for the end of the turn. Celery's own ``Request`` decides which events
and signals follow an end, so they are those of the installed version.
"""

import logging
from functools import partial
from typing import Any, NamedTuple

from celery.exceptions import Ignore, Reject
from celery.worker.request import Request

from celery_tsumugi import compat
from celery_tsumugi.body.attempt import Attempt
from celery_tsumugi.body.execution import NotNeeded
from celery_tsumugi.model.messages import Kept
from celery_tsumugi.worker.tracing import Traced

logger = logging.getLogger("celery_tsumugi")

NO_RESULT = "'suspended, or not needed'"


class AlreadyReported(Ignore):  # type: ignore[misc]
    """For the main process: the end of the message's task is announced elsewhere."""


class AlreadyRejected(AlreadyReported):
    """The same, and the broker is to discard the message as rejected."""


class _StandIn(Request):  # type: ignore[misc]
    # The run decides what the backend shows.
    store_errors = False


class _Eventer(NamedTuple):
    """Has what a ``Request`` uses of Celery's event dispatcher."""

    attempt: Attempt
    hostname: str
    enabled: bool

    def send(self, kind: str, **fields: Any) -> None:
        self.attempt.session.scheduler.publisher.send_event(kind, self.hostname, fields)


def announce_start(hostname: str, attempt: Attempt, message: Kept, *, events: bool) -> None:
    request, name = message.request, message.name
    shown = {"name": name, "args": request.get("argsrepr"), "kwargs": request.get("kwargsrepr")}
    compat.log_received({"id": attempt.task_id, "eta": None, **shown})
    if events and attempt.task.send_events:
        send = partial(_Eventer(attempt, hostname, events).send, uuid=attempt.task_id)
        fields = {key: request.get(key) for key in ("root_id", "parent_id", "eta", "expires")}
        send("task-received", retries=attempt.node.retries, **shown, **fields)
        send("task-started")


def must_announce_rejection(attempt: Attempt, traced: Traced, *, is_carried: bool) -> bool:
    """Whether the body has raised `Reject`, and this process must announce that.

    Celery may send `task_failure`, whose arguments are at hand here. The exception goes on to the
    main process only if the task has a request class or a strategy of its own.
    """
    if not isinstance(compat.error_in(traced.result), Reject) or attempt.session.world.is_eager:
        return False
    return is_carried or not compat.has_own_handling(attempt.task)


def announce_end(
    hostname: str, attempt: Attempt, traced: Traced, *, events: bool
) -> AlreadyReported:
    """Sends the events and signals for the way in which the task has ended.

    Returns the exception that tells the main process so, in case the node had a message.
    """
    end = AlreadyReported()

    def reject(_logger: object, _errors: object, requeue: bool) -> None:
        nonlocal end
        # The run sends a node again itself, so the broker must not requeue it.
        end = AlreadyReported() if requeue else AlreadyRejected()

    given, task = traced.request, attempt.task
    try:
        request = compat.request_without_message(
            _StandIn,
            task,
            {**given, "id": attempt.task_id},
            (given.get("args", ()), given.get("kwargs", {})),
            hostname=hostname,
            eventer=_Eventer(attempt, hostname, events),
            on_reject=reject,
        )
        # Celery would have done so before the body, and rejects only what it has not acknowledged.
        request.acknowledged = not task.acks_late
        failure = compat.exception_info_in(traced.result)
        if failure is None or isinstance(compat.error_in(traced.result), NotNeeded):
            text, seconds = compat.success_in(traced.result)
            request.send_event("task-succeeded", result=text or NO_RESULT, runtime=seconds or 0)
        else:
            # Celery also drops the id from the requests that it holds, as for any task that ends.
            request.on_failure(failure, return_ok=True)
    except Exception:
        logger.exception("Could not announce the end of %s.", task.name)
    return end
