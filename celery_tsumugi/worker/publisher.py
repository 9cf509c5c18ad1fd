"""Sends messages through Celery."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from celery import Task
from celery.exceptions import SoftTimeLimitExceeded
from kombu.exceptions import BatchPublishError, ChannelError, LimitExceeded, OperationalError

from celery_tsumugi import telemetry
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.errors import InvalidInputError
from celery_tsumugi.model.args import decode_payload
from celery_tsumugi.model.failure import Failure, mask_passwords
from celery_tsumugi.model.jobs import Message, Receipt
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.store.forks import between_forks
from celery_tsumugi.worker import wire

logger = logging.getLogger("celery_tsumugi")

_OUTAGES = (OperationalError, BatchPublishError, LimitExceeded, OSError, SoftTimeLimitExceeded)
# Timers do the retrying. One quick second try gets past a connection that has gone stale.
RETRY = {"max_retries": 1, "interval_start": 0, "interval_step": 0, "interval_max": 0}
_BACKLOG_TRUST = 0.1
_REFS_PER_MESSAGE = 10
_WARNING_INTERVAL = 30


def is_limited(task: Task) -> bool:
    """Celery's limits and an override's additions are by the message, so each node needs one."""
    overridden = type(task).apply_async is not Task.apply_async
    return bool(overridden or task.rate_limit or task.time_limit or task.soft_time_limit)


class _Enveloping:
    """A producer that swaps the body at the last moment.

    So routers, ``apply_async`` overrides, signals and monitors all see the real arguments.
    """

    def __init__(self, producer: Any, message: Message, given: wire.Arguments) -> None:
        self._producer = producer
        self._message = message
        self._given = list(given[0]), dict(given[1])
        self.has_published = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, *args: Any, **options: Any) -> Any:
        # Events come this way too.
        if isinstance(body, tuple):
            envelope = wire.envelope(self._message.entries)
            wire.add_additions(envelope, self._given, (list(body[0]), body[1]))
            self.has_published = True
            body = (), envelope, body[2]
        return self._producer.publish(body, *args, **options)


class CeleryPublisher:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._app = registry.app
        self._backlogs: dict[str, tuple[float, int | None]] = {}
        self._quiet_until = 0.0

    def send(self, messages: Sequence[Message]) -> list[Receipt]:
        messages = self._split(messages)
        refused = []
        try:
            with self._producer() as producer, producer.batch() if messages[1:] else nullcontext():
                for message in messages:
                    try:
                        self._send(producer, message)
                    except (*_OUTAGES, *_errors_of(producer.connection)):
                        raise
                    except Exception as error:
                        # kombu may reconnect to declare a queue, and trip over the old channel.
                        if getattr(producer._channel, "closed", False):
                            raise
                        refused.append(Receipt(message, Failure.of(error)))
        except Exception as error:
            self._note_outage(error)
            return [Receipt(message, None) for message in messages]
        return refused

    def advance(self, refs: Sequence[Ref], queue: str | None = None) -> None:
        queue = queue or self._registry.settings.scheduler_queue
        for first in range(0, len(refs), _REFS_PER_MESSAGE):
            names = [ref.name for ref in refs[first : first + _REFS_PER_MESSAGE]]
            if not self._send_advance(queue, {"timers": names}):
                return

    def mark(self, queue: str, sent_at: float) -> None:
        self._send_advance(queue, {"marker": [queue, sent_at]})

    def backlog(self, queue: str) -> int | None:
        asked_at, count = self._backlogs.get(queue, (0.0, None))
        if time.monotonic() - asked_at > _BACKLOG_TRUST:
            try:
                count = self._count(queue)
            except Exception as error:
                self._note_outage(error)
                count = None
            self._backlogs[queue] = time.monotonic(), count
        return count

    def close(self) -> None:
        """Celery's pool owns the connections."""

    @contextmanager
    def _producer(self) -> Iterator[Any]:
        with self._app.producer_or_acquire() as producer:
            is_sql = producer.__connection__.transport.driver_type == "sql"
            with between_forks() if is_sql else nullcontext():
                yield producer

    def _note_outage(self, error: Exception) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_INTERVAL
            problem = mask_passwords(f"{type(error).__name__}: {error}")
            logger.warning("The broker is unavailable; workers will send later. %s", problem)

    def _count(self, queue: str) -> int:
        with self._producer() as producer:
            connection = producer.connection
            connection.ensure_connection(max_retries=0)
            try:
                # A channel of its own, since RabbitMQ closes one that asks for a missing queue.
                with connection.channel() as channel:
                    return int(channel.queue_declare(queue, passive=True).message_count)
            except ChannelError as error:
                if "NOT_FOUND" not in str(error):
                    raise
                # It will have to be declared anew.
                connection.declared_entities.clear()
                return 0
            except connection.connection_errors:
                connection.collect()
                raise

    def _split(self, messages: Sequence[Message]) -> list[Message]:
        parts = []
        for message in messages:
            task = self._registry.task(message.task) if message.entries[1:] else None
            if task and is_limited(task):
                parts += [message._replace(entries=[entry]) for entry in message.entries]
            else:
                parts.append(message)
        return parts

    def _arguments(self, message: Message) -> wire.Arguments:
        try:
            return self._registry.arguments(message.task, message.payload)
        except InvalidInputError:
            # The worker that runs it may have other types, and has the last word.
            return decode_payload(message.payload)

    def _send(self, producer: Any, message: Message) -> None:
        task, (args, kwargs) = self._registry.task(message.task), self._arguments(message)
        enveloping = _Enveloping(producer, message, (args, kwargs))
        options = _options(enveloping)
        if not _is_printable(message):
            options |= {"argsrepr": "(...)", "kwargsrepr": "{...}"}
        if message.queue:
            options["queue"] = message.queue
        if message.headers:
            options["headers"] = dict(message.headers)
        tracing = telemetry.tracing()
        with tracing.within(message.headers) if tracing else nullcontext():
            if task:
                task.apply_async(args, kwargs, **options)
            if not enveloping.has_published:
                # Also where an override holds the message back, as a duplicate: a node must go.
                self._app.send_task(message.task, args, kwargs, **options)

    def _send_advance(self, queue: str, kwargs: dict[str, Any]) -> bool:
        try:
            with self._producer() as producer:
                options = _options(producer)
                self._app.send_task(wire.ADVANCE, (), kwargs, queue=queue, **options)
        except Exception as error:
            self._note_outage(error)
            return False
        return True


def _is_printable(message: Message) -> bool:
    """Celery's repr of the arguments raises for an integer that is too long to print."""
    return '{"$":["int",' not in message.payload


def _options(producer: Any) -> dict[str, Any]:
    return {
        "producer": producer,
        "ignore_result": True,
        "add_to_parent": False,
        "retry_policy": RETRY,
    }


def _errors_of(connection: Any) -> tuple[type[Exception], ...]:
    return (*connection.connection_errors, *connection.channel_errors)
