"""Sends messages through Celery: ``apply_async`` makes each, and our connections carry them."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from celery import Task, uuid
from celery.exceptions import SoftTimeLimitExceeded

from celery_tsumugi import telemetry
from celery_tsumugi.broker import calls, changes, destinations, message_format, overrides, tenants
from celery_tsumugi.broker.calls import Call, is_overridden
from celery_tsumugi.broker.connections import Connections, Publication
from celery_tsumugi.broker.overrides import Asking, Commit, Holdup
from celery_tsumugi.broker.transactions import Transactions
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.errors import StoreUnavailableError
from celery_tsumugi.model.failure import Failure, mask_passwords
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.messages import (
    Declined,
    Deferred,
    Destination,
    Message,
    Notice,
    Receipt,
    Sent,
)
from celery_tsumugi.model.states import NodeState

logger = logging.getLogger("celery_tsumugi")

_BACKLOG_TRUST = 0.1
_REFS_PER_MESSAGE = 10
_WARNING_INTERVAL = 30
_ROLLED_BACK = Failure(
    "its task's apply_async waited for a transaction, which was rolled back. "
    "Use start_on_commit() to start no run in that case."
)


def is_limited(task: Task) -> bool:
    """Celery's limits and an override's answer are by the message, so each node needs one."""
    return bool(is_overridden(task) or task.rate_limit or task.time_limit or task.soft_time_limit)


class _Answer(NamedTuple):
    """What came of a call of ``apply_async``."""

    call: Call
    asking: Asking | None
    has_message: bool
    holdup: Holdup


class _OutageError(OSError):
    """Keeps Celery from announcing a message that has not left."""


class CeleryPublisher:
    def __init__(self, registry: Registry, commit: Commit, fit: Callable[[Task], None]) -> None:
        """``fit`` prepares a task whose override is asked, so that it cannot run the body."""
        self._fit = fit
        self._registry = registry
        self._app = registry.app
        self._commit = commit
        self._connections = Connections(registry.app)
        self._backlogs: dict[str, tuple[float, int | None]] = {}
        self._quiet_until = 0.0
        calls.install()

    def send(self, messages: Sequence[Message]) -> list[Receipt]:
        messages = self._split(messages)
        answers, receipts = [], []
        for message in messages:
            tracing = telemetry.tracing()
            try:
                with tracing.within(message.headers) if tracing else nullcontext():
                    answer = self._ask(message, is_alone=len(messages) == 1)
                answers += [answer] if answer else []
            except (StoreUnavailableError, SoftTimeLimitExceeded):
                receipts.append(Receipt(message, None))
            except Exception as error:
                failure = Failure.of(error)
                receipts.append(Receipt(message, Declined(f"raised {failure.summary}", failure)))
        return receipts + self._finish(answers)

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
        if time.monotonic() - asked_at > _BACKLOG_TRUST:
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
            self._connections.lend(publish)
        except Exception as error:
            self._note_outage(error)

    def hear(self, notice: Notice) -> None:
        """Frees the lock of a node that has ended with no hook to do so."""
        details = notice.details
        if notice.signal != "node_finished" or details["state"] is NodeState.COMPLETED:
            return
        if (task := self._registry.task(details["task"])) and is_overridden(task):
            where = details["run_id"], details["node_id"]
            overrides.release_abandoned(self._registry, self._commit, task, *where)

    def close(self) -> None:
        self._connections.close()

    def _split(self, messages: Sequence[Message]) -> list[Message]:
        parts = []
        for message in messages:
            task = self._registry.task(message.task) if message.entries[1:] else None
            if task and is_limited(task):
                parts += [message._replace(entries=[entry]) for entry in message.entries]
            else:
                parts.append(message)
        return parts

    def _ask(self, message: Message, *, is_alone: bool) -> _Answer | None:
        """None if the node no longer needs the message."""
        task, asking = self._registry.task(message.task), None
        arguments = overrides.arguments_of(self._registry, message.task, message.payload)
        new_call = partial(Call, self._app, message, arguments, self._connections.template)
        transactions = Transactions()
        if task and is_overridden(task):
            self._fit(task)
            asking = Asking(self._registry, self._commit, task, message)
            if not asking.is_needed():
                return None
            call = new_call(asking.task_id, asking.envelop)
            call.on_late = partial(self._send_late, asking)
            has_message, holdup = asking.ask(call, transactions.has_new_callbacks)
        else:
            call = new_call(uuid(), partial(_envelop, changes.as_sent(task, arguments)))
            call.on_late = partial(self._send_late, None)
            call.on_publication = self._publish_now if is_alone else None
            send = task.apply_async if task else partial(self._app.send_task, message.task)
            options = {"origin": call.origin(), "queue": message.queue or None}
            has_message, holdup = overrides.holdup(call, partial(send, *arguments, **options))
        if isinstance(holdup, Declined) and transactions.take_over(
            partial(self._send_after_commit, asking, call),
            partial(self._report, _rollback(message)),
        ):
            holdup = Deferred()
        elif asking is None and isinstance(holdup, Declined):
            # With no override, it is Celery that objects, and it always will.
            holdup = holdup.error or holdup
        return _Answer(call, asking, has_message, holdup)

    def _publish_now(self, publication: Publication) -> None:
        try:
            refused = self._connections.publish([[publication]])
        except Exception as error:
            self._note_outage(error)
            raise _OutageError from error
        if refused:
            raise refused[0]

    def _send_after_commit(
        self, asking: Asking | None, call: Call, callbacks: Callable[[], object]
    ) -> None:
        answer = _Answer(call, asking, *overrides.holdup(call, callbacks))
        self._report(*self._finish([answer], is_late=True))

    def _send_late(self, asking: Asking | None, call: Call) -> None:
        self._send_after_commit(asking, call, lambda: None)

    def _report(self, *receipts: Receipt) -> None:
        try:
            self._commit(partial(delivery.after_send, receipts=receipts))
        except Exception as error:
            logger.warning("Could not store what became of a deferred message: %s", error)

    def _finish(self, answers: Sequence[_Answer], *, is_late: bool = False) -> list[Receipt]:
        """Publishes the messages that there are."""
        receipts, calls = [], []
        for call, asking, has_message, holdup in answers:
            if not has_message:
                if asking:
                    asking.give_up(call)
                receipts.append(Receipt(call.message, holdup))
            elif asking is None or asking.keep_approval(call):
                calls.append(call)
        results = {call: self._sent(call) for call in calls if call.on_publication}
        results |= self._publish(
            self._connections, [c for c in calls if not (c.on_publication or c.own_connection)]
        )
        for call in calls:
            if call.own_connection and not call.on_publication:
                connections = Connections(self._app, call.own_connection)
                results |= self._publish(connections, [call])
                connections.close()
        for call, result in results.items():
            if is_late or result != Sent(Destination(call.message.queue)):
                receipts.append(Receipt(call.message, result))
        return receipts

    def _publish(
        self, connections: Connections, calls: Sequence[Call]
    ) -> dict[Call, Sent | Failure | None]:
        try:
            refused = connections.publish([call.publications for call in calls]) if calls else {}
        except Exception as error:
            self._note_outage(error)
            return dict.fromkeys(calls)
        return {
            call: Failure.of(refused[index]) if index in refused else self._sent(call)
            for index, call in enumerate(calls)
        }

    def _sent(self, call: Call) -> Sent | Failure | None:
        sent = destinations.of(self._app, call.message.queue, call.publications[0].options)
        own = call.own_connection
        if own and own.as_uri() != self._connections.template.as_uri():
            # Nothing can be seen of another broker's queues.
            return sent._replace(destination=Destination(""))
        return sent

    def _send_advance(self, kwargs: dict[str, Any], options: dict[str, Any]) -> bool:
        producer = _Producer(self._connections.template, self._publish_now)
        try:
            self._app.send_task(
                message_format.ADVANCE,
                (),
                kwargs,
                producer=producer,
                ignore_result=True,
                add_to_parent=False,
                **options,
            )
        except Exception as error:
            self._note_outage(error)
            return False
        return True

    def _note_outage(self, error: Exception) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_INTERVAL
            problem = mask_passwords(f"{type(error).__name__}: {error}")
            logger.warning("The broker is unavailable; workers will send later. %s", problem)


class _Producer(NamedTuple):
    """As much of a producer as Celery uses."""

    connection: Any
    on_publication: Callable[[Publication], None]

    def publish(self, body: Any, **options: Any) -> None:
        self.on_publication(Publication(body, options))


def _envelop(given: message_format.Arguments, call: Call) -> dict[str, Any]:
    """For a task with no override, whose arguments only a signal's handler may have changed."""
    found = {} if call.sent == given else changes.between(given, call.sent)
    return message_format.envelope(call.message.entries, found)


def _rollback(message: Message) -> Receipt:
    """Only the transaction that started a run has a say in whether its nodes run."""
    if tenants.is_callers(message):
        return Receipt(message, _ROLLED_BACK)
    return Receipt(message, Declined("waited for a transaction that was rolled back"))
