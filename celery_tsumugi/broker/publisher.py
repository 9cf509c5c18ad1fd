"""The scheduler's publisher: it sends the messages of a commit, and says what became of each.

``apply_async`` makes each message (see `calls`), and our own connections carry it. Nothing here
raises for the broker's sake. A timer sends again what its receipt says has not left.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any

from celery import Task
from celery.exceptions import SoftTimeLimitExceeded
from kombu.exceptions import EncodeError

from celery_tsumugi.broker import (
    backend_states,
    destinations,
    interception,
    isolation,
    local_messages,
    message_format,
    overrides,
    reprs,
)
from celery_tsumugi.broker.calls import Call
from celery_tsumugi.broker.connections import Connections, Publication
from celery_tsumugi.broker.interception import is_overridden
from celery_tsumugi.broker.overrides import Commit, OverriddenCall
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.engine.canvas import values
from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.errors import StoreUnavailableError
from celery_tsumugi.model.canvas import BackendWrite
from celery_tsumugi.model.failure import Failure, mask_passwords
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.messages import (
    Declined,
    Deferred,
    Destination,
    Kept,
    Message,
    Notice,
    Postponed,
    Receipt,
    Sent,
)
from celery_tsumugi.model.states import NodeState

logger = logging.getLogger("celery_tsumugi")

# For how many seconds a queue's backlog is remembered.
_MAX_AGE = 0.1
_REFS_PER_MESSAGE = 10
_ITEMS_PUBLISHED = 1000
_WARNING_INTERVAL = 30
_ROLLED_BACK = Failure(
    "its task's apply_async waited for a transaction, which was rolled back. "
    "Use start_on_commit() to start no run in that case."
)


def is_limited(task: Task) -> bool:
    """Celery's rate limit and an override's answer are by the message, so each node needs one."""
    return bool(task.rate_limit or is_overridden(task))


class _OutageError(OSError):
    """Keeps Celery from announcing a message that has not left."""


class CeleryPublisher:
    def __init__(self, registry: Registry, commit: Commit, patch: Callable[[Task], None]) -> None:
        """``patch`` keeps a task's override from running the body itself."""
        self._patch = patch
        self._registry = registry
        self._app = registry.app
        self._commit = commit
        self._connections = Connections(registry.app)
        self._backlogs: dict[str, tuple[float, int | None]] = {}
        self._quiet_until = 0.0
        self._reprs = reprs.Notes(registry, commit)
        interception.install()

    def send(
        self, messages: Sequence[Message], has_time: Callable[[], bool] = lambda: True
    ) -> list[Receipt]:
        """Tasks with an override come last and by themselves, since an override may hang."""
        groups: dict[Task | None, list[Message]] = {None: []}
        for message in chain.from_iterable(map(self._split, messages)):
            groups.setdefault(self._overridden(message.task), []).append(message)
        sent = (self._send_together(group, task, has_time) for task, group in groups.items())
        return list(chain.from_iterable(sent))

    def _send_together(
        self, messages: Sequence[Message], overridden: Task | None, has_time: Callable[[], bool]
    ) -> list[Receipt]:
        made, receipts = [], []
        for message in messages:
            try:
                if not (message.call or has_time()):
                    receipts.append(Receipt(message, Postponed()))
                elif call := self._call(message, overridden, is_alone=len(messages) == 1):
                    made.append(call)
            except (StoreUnavailableError, SoftTimeLimitExceeded):
                receipts.append(Receipt(message, None))
            except EncodeError as error:
                # The step before has returned what the serializer refuses.
                receipts.append(Receipt(message, Failure.of(error)))
            except Exception as error:
                failure = Failure.of(error)
                receipts.append(Receipt(message, Declined(f"raised {failure.summary}", failure)))
        return receipts + self._finish(made)

    def keep(self, message: Message) -> Kept | None:
        try:
            call = Call(self._registry, message, self._connections.template, lambda call: None)
            call.make()
        except Exception:
            # `send` will meet the same trouble, and knows what follows from it.
            return None
        self._note_hidden([call])
        self._note_shown([call])
        if not call.settle() or call.own_connection:
            return None
        made, *events = call.publications
        if events:
            # The `task-sent` event is for monitors, and so it does leave.
            with suppress(Exception):
                self._publish_now(*events)
        return local_messages.received(self._app, message, made, call)

    def advance(self, refs: Sequence[Ref], queue: str | None = None) -> None:
        queue = queue or self._registry.settings.scheduler_queue
        for first in range(0, len(refs), _REFS_PER_MESSAGE):
            names = [ref.name for ref in refs[first : first + _REFS_PER_MESSAGE]]
            if not self._send_advance({"timers": names}, {"queue": queue}):
                return

    def send_probe(self, queue: str, sent_at: float) -> None:
        self._send_advance(
            {"marker": [queue, sent_at]}, destinations.options_for(Destination.parse(queue))
        )

    def backlog(self, queue: str) -> int | None:
        asked_at, count = self._backlogs.get(queue, (0.0, None))
        if time.monotonic() - asked_at > _MAX_AGE:
            try:
                count = self._connections.count(queue)
            except Exception as error:
                self._note_outage(error)
                count = None
            self._backlogs[queue] = time.monotonic(), count
        return count

    def send_event(self, kind: str, hostname: str, fields: dict[str, Any]) -> None:
        def publish(producer: Any) -> None:
            dispatcher = self._app.events.Dispatcher(producer.connection, hostname, enabled=False)
            dispatcher.publish(kind, fields, producer)

        try:
            self._connections.use(publish)
        except Exception as error:
            self._note_outage(error)

    def write_to_backend(self, writes: Sequence[BackendWrite]) -> list[Ref]:
        return backend_states.write(self._registry, writes)

    def on_notice(self, notice: Notice) -> None:
        """Frees the lock of a node that has ended with no hook to do so."""
        details = notice.details
        if notice.signal != "node_finished" or details["state"] is NodeState.COMPLETED:
            return
        if task := self._overridden(details["task"]):
            where = details["run_id"], details["node_id"]
            overrides.release_abandoned(self._registry, self._commit, task, *where)

    def close(self) -> None:
        self._connections.close()

    def _overridden(self, name: str) -> Task | None:
        task = self._registry.task(name)
        return task if task and is_overridden(task) else None

    def _split(self, message: Message) -> Sequence[Message]:
        if message.split and (task := self._registry.task(message.task)) and is_limited(task):
            return message.split()
        return [message]

    def _call(self, message: Message, overridden: Task | None, *, is_alone: bool) -> Call | None:
        """Calls ``apply_async``. Gives None if the node no longer needs the message."""
        if isinstance(message.call, Call):
            return message.call.reuse_for(message)
        if not values.is_complete(message.payload):
            message = self._with_previous(message, is_read=bool(overridden))
        parts = self._registry, message, self._connections.template, self._send_late
        call: Call
        if overridden:
            self._patch(overridden)
            call = OverriddenCall(self._commit, *parts)
            if not call.is_needed():
                return None
        else:
            call = Call(*parts)
            call.publish_now = self._publish_alone if is_alone else None
        call.make()
        if isinstance(call.reason, Declined) and call.transactions.take_over(
            partial(self._send_late, call), partial(self._report, [_rollback(message)])
        ):
            call.reason = Deferred()
        return call

    def _with_previous(self, message: Message, *, is_read: bool) -> Message:
        """Reads the value that a canvas's task takes. Monitors need only the start of a list."""
        run_id, payload = message.entries[0].run_id, message.payload
        if is_read or not self._registry.has_static_routes:
            return message._replace(payload=values.whole(self._commit, run_id, payload))
        rule = partial(values.complete, run_id=run_id, payload=payload, most=_ITEMS_PUBLISHED)
        return message._replace(payload=self._commit(rule))

    def _note_hidden(self, made: Sequence[Call]) -> None:
        """Notes which tasks hide their arguments. A node that began before that would show them."""
        for task in {call.message.task for call in made if call.hides_arguments}:
            self._reprs.note_hidden(task)

    def _note_shown(self, made: Sequence[Call]) -> None:
        for task in {call.message.task for call in made if call.hides_arguments is False}:
            self._reprs.note_shown(task)

    def _publish_alone(self, call: Call, publication: Publication) -> None:
        if call.hides_arguments and not self._reprs.is_noted_hidden(call.message.task):
            # Left to `_finish`: on a hook's thread, the note could wait for the sender's locks.
            call.publish_now = None
        else:
            self._publish_now(publication)

    def _publish_now(self, publication: Publication) -> None:
        try:
            refused = self._connections.publish([[publication]])
        except Exception as error:
            self._note_outage(error)
            raise _OutageError from error
        if refused:
            raise refused[0]

    def _send_late(self, call: Call, on_commit: Callable[[], object] = lambda: None) -> None:
        """Publishes a message that ``apply_async`` has left to a transaction or a thread."""
        call.isolation.call(partial(call.run, on_commit), is_overridden=False)
        self._report(self._finish([call], is_late=True))

    def _report(self, receipts: Sequence[Receipt]) -> None:
        try:
            self._commit(partial(delivery.after_send, receipts=receipts))
        except Exception as error:
            logger.warning("Could not store what became of a deferred message: %s", error)

    def _finish(self, made: Sequence[Call], *, is_late: bool = False) -> list[Receipt]:
        """Publishes what the calls have made. A message that goes as expected needs no receipt."""
        receipts, together = [], []
        results: dict[Call, Sent | Failure | None] = {}
        self._note_hidden(made)
        for call in made:
            if not call.settle():
                if not call.has_message:
                    receipts.append(Receipt(call.message, call.reason))
            elif call.publish_now:
                results[call] = self._sent(call)
            elif call.own_connection:
                with closing(Connections(self._app, call.own_connection)) as connections:
                    results |= self._publish(connections, [call])
            else:
                together.append(call)
        if together:
            results |= self._publish(self._connections, together)
        for call, result in results.items():
            if is_late or result != Sent(Destination(call.message.queue)):
                receipts.append(Receipt(call.message, result))
        self._note_shown(made)
        return receipts

    def _publish(
        self, connections: Connections, made: Sequence[Call]
    ) -> dict[Call, Sent | Failure | None]:
        try:
            refused = connections.publish([call.publications for call in made])
        except Exception as error:
            self._note_outage(error)
            return dict.fromkeys(made)
        return {
            call: Failure.of(refused[index]) if index in refused else self._sent(call)
            for index, call in enumerate(made)
        }

    def _sent(self, call: Call) -> Sent:
        sent = destinations.of(self._app, call.message.queue, call.publications[0].options)
        own = call.own_connection
        if own and own.as_uri() != self._connections.template.as_uri():
            # Nothing can be seen of another broker's queues.
            return sent._replace(destination=Destination(""))
        return sent

    def _send_advance(self, kwargs: dict[str, Any], options: dict[str, Any]) -> bool:
        # Celery uses no more of a producer than this.
        producer = SimpleNamespace(
            connection=self._connections.template,
            publish=lambda body, **options: self._publish_now(Publication(body, options)),
        )
        ours = {"producer": producer, "ignore_result": True, "add_to_parent": False}
        try:
            self._app.send_task(message_format.ADVANCE, (), kwargs, **ours, **options)
        except Exception as error:
            self._note_outage(error)
            return False
        return True

    def _note_outage(self, error: Exception) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_INTERVAL
            problem = mask_passwords(f"{type(error).__name__}: {error}")
            logger.warning("The broker is unavailable; workers will send later. %s", problem)


def _rollback(message: Message) -> Receipt:
    """Only the transaction that started a run has a say in whether its nodes run."""
    if isolation.is_callers(message):
        return Receipt(message, _ROLLED_BACK)
    return Receipt(message, Declined("waited for a transaction that was rolled back"))
