"""Sends messages through Celery."""

import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext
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
from celery_tsumugi.worker import wire
from celery_tsumugi.worker.outlets import RETRY, Outlet, Outlets
from celery_tsumugi.worker.stencils import Stencil, Stencils

logger = logging.getLogger("celery_tsumugi")

_OUTAGES = (OperationalError, BatchPublishError, LimitExceeded, OSError, SoftTimeLimitExceeded)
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

    def __init__(self, outlet: Outlet, message: Message, given: wire.Arguments) -> None:
        self._outlet = outlet
        self._producer = outlet.producer
        self._message = message
        self._given = list(given[0]), dict(given[1])
        # What it has published.
        self.stencil: Stencil | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, *args: Any, **options: Any) -> Any:
        # Events come this way too.
        if isinstance(body, tuple):
            envelope = wire.envelope(self._message.entries)
            wire.add_additions(envelope, self._given, (list(body[0]), body[1]))
            self.stencil = Stencil(body[2], options | {"headers": dict(options["headers"])})
            return self._outlet.publish(((), envelope, body[2]), options)
        return self._producer.publish(body, *args, **options)


class CeleryPublisher:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._app = registry.app
        self._outlets = Outlets(registry.app)
        self._stencils = Stencils(registry)
        self._backlogs: dict[str, tuple[float, int | None]] = {}
        self._quiet_until = 0.0

    def send(self, messages: Sequence[Message]) -> list[Receipt]:
        messages = self._split(messages)
        refused = []
        try:
            with self._outlets.lend(is_batch=len(messages) > 1) as outlet:
                for message in messages:
                    try:
                        self._send(outlet, message)
                    except (*_OUTAGES, *_errors_of(outlet.producer.connection)):
                        raise
                    except Exception as error:
                        if outlet.is_broken:
                            raise
                        refused.append(Receipt(message, Failure.of(error)))
        except Exception as error:
            self._note_outage(error)
            return [Receipt(message, None) for message in messages]
        return refused

    def advance(self, refs: Sequence[Ref]) -> None:
        for first in range(0, len(refs), _REFS_PER_MESSAGE):
            names = [ref.name for ref in refs[first : first + _REFS_PER_MESSAGE]]
            if not self._send_advance(self._registry.settings.scheduler_queue, {"timers": names}):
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
        self._outlets.close()

    def _note_outage(self, error: Exception) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_INTERVAL
            problem = mask_passwords(f"{type(error).__name__}: {error}")
            logger.warning("The broker is unavailable; workers will send later. %s", problem)

    def _count(self, queue: str) -> int:
        with self._outlets.producer() as producer:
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

    def _repetition(self, message: Message) -> tuple[Stencil, Any, dict[str, Any]] | None:
        task = self._registry.task(message.task)
        if task and _is_printable(message) and (stencil := self._stencils.find(task, message)):
            return stencil, *self._stencils.fill(stencil, message, self._arguments(message))
        return None

    def _send(self, outlet: Outlet, message: Message) -> None:
        if repetition := self._repetition(message):
            outlet.repeat(*repetition)
            return
        task, (args, kwargs) = self._registry.task(message.task), self._arguments(message)
        enveloping = _Enveloping(outlet, message, (args, kwargs))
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
            if task and enveloping.stencil:
                self._stencils.keep(task, message, enveloping.stencil)
            else:
                # Also where an override holds the message back, as a duplicate: a node must go.
                self._app.send_task(message.task, args, kwargs, **options)

    def _send_advance(self, queue: str, kwargs: dict[str, Any]) -> bool:
        try:
            with self._outlets.lend() as outlet:
                options = _options(outlet.producer)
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
