"""Does in a pool process what the main process does once a task's tracer has returned.

That is for a carried node, of which the main process never hears, and for a message's own node if
that cannot wait for the end of the turn. Celery's own ``Request`` decides which events and signals
there are, so they are those of the installed version.
"""

import logging
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from celery.exceptions import Ignore, Reject
from celery.worker.request import Request

from celery_tsumugi import compat
from celery_tsumugi.body.attempt import Attempt
from celery_tsumugi.body.execution import NotNeeded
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


def is_rejection_for_pool(attempt: Attempt, traced: Traced, *, is_carried: bool) -> bool:
    """Celery may send `task_failure` for a `Reject`, and the main process lacks the arguments.

    A request class of the user's must still get it there. An eager task has no such handling.
    """
    if not isinstance(compat.error_in(traced.result), Reject) or attempt.session.world.is_eager:
        return False
    return is_carried or not compat.has_own_handling(attempt.task)


def announce(hostname: str, attempt: Attempt, traced: Traced, *, events: bool) -> AlreadyReported:
    """Gives what the main process is to be told, if the message was made for this node."""
    end = AlreadyReported()

    def reject(_logger: object, _errors: object, requeue: bool) -> None:
        nonlocal end
        # The run sends a node again itself, so the broker must not requeue it.
        end = AlreadyReported() if requeue else AlreadyRejected()

    try:
        request = _request(hostname, attempt, traced, reject, events=events)
        failure = compat.exception_info_in(traced.result)
        if failure is None or isinstance(compat.error_in(traced.result), NotNeeded):
            text, seconds = compat.success_in(traced.result)
            request.send_event("task-succeeded", result=text or NO_RESULT, runtime=seconds or 0)
        else:
            # It also takes the task's id out of the worker's index, as for any task that has ended.
            request.on_failure(failure, return_ok=True)
    except Exception:
        logger.exception("Could not announce the end of %s.", attempt.task.name)
    return end


def _request(
    hostname: str, attempt: Attempt, traced: Traced, reject: Callable[..., None], *, events: bool
) -> Any:
    given, task = traced.request, attempt.task
    publisher = attempt.session.scheduler.publisher
    request = _StandIn(
        SimpleNamespace(delivery_info=given["delivery_info"], properties=given.get("properties")),
        on_reject=reject,
        hostname=hostname,
        eventer=SimpleNamespace(enabled=events, send=partial(_send, publisher, hostname)),
        app=task.app,
        task=task,
        headers={**given, "id": attempt.task_id, "task": task.name},
        body=(given.get("args", ()), given.get("kwargs", {}), {}),
        decoded=True,
    )
    # Celery would have done so before the body, and rejects only what it has not acknowledged.
    request.acknowledged = not task.acks_late
    return request


def _send(publisher: Any, hostname: str, kind: str, **fields: Any) -> None:
    publisher.send_event(kind, hostname, fields)
