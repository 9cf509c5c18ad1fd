"""Calls a task's ``apply_async`` for a node, and catches the message that comes out.

The publisher makes one `Call` for each message. Overrides, routers, signals and monitors all see
the node's real arguments. `interception` brings the call back here from ``Celery.send_task``, and
Celery then gets a producer that replaces the body with the node's envelope.
"""

import logging
import re
import threading
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cache, partial
from types import MappingProxyType
from typing import Any, Self

from celery import Celery, Task, signals
from celery.exceptions import SoftTimeLimitExceeded
from kombu import Connection
from kombu.exceptions import OperationalError
from kombu.utils import json

from celery_tsumugi import compat
from celery_tsumugi.broker import context_headers, destinations, message_format, reprs, shortcuts
from celery_tsumugi.broker.connections import Publication
from celery_tsumugi.broker.interception import (
    MarkedArgs,
    MarkedKwargs,
    Origin,
    current_call,
    is_overridden,
    is_patched,
)
from celery_tsumugi.broker.isolation import Isolation
from celery_tsumugi.broker.message_format import SCALARS, Arguments
from celery_tsumugi.broker.transactions import NO_TRANSACTIONS, Transactions
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.errors import InvalidInputError
from celery_tsumugi.model.args import decode_payload
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.messages import Declined, Deferred, Message

logger = logging.getLogger("celery_tsumugi")

# Why a call has no message to send. None stands for an outage, as in a `Receipt`.
Reason = Failure | Declined | Deferred | None

_HUGE_INT = '{"$":["int",'
_DECLINING = re.compile("Already|Duplicate|Lock")


def arguments_of(registry: Registry, name: str, payload: str) -> Arguments:
    try:
        return registry.arguments(name, payload)
    except InvalidInputError:
        # The worker that runs the task may have other types, so it decides.
        return decode_payload(payload)


def refusal(name: str, fault: str) -> Failure:
    return Failure(
        f"the apply_async of {name!r} {fault}, but a node needs exactly one message of its own "
        "task. Use a task without that override as the node."
    )


class Call:
    """One call of a plain ``apply_async``. To Celery it is the router and the producer."""

    # Headers that take the place of the override's.
    headers: Mapping[str, Any] = MappingProxyType({})
    # If set, it publishes at once, before Celery's `after_task_publish`.
    publish_now: Callable[["Call", Publication], None] | None = None
    # What has reached `send_task`.
    sends = 0
    options: Mapping[str, Any] = MappingProxyType({})
    own_connection: Connection | None = None
    has_called_body = False
    # None if its message does not tell.
    hides_arguments: bool | None = None
    _error: BaseException | None = None
    # The result of `run`.
    has_message = _has_returned = False
    reason: Reason = None

    def __init__(
        self,
        registry: Registry,
        message: Message,
        connection: Connection,
        on_late: Callable[["Call"], None],
    ) -> None:
        """``on_late`` is called if the message comes after ``apply_async`` has returned."""
        self.message, self.connection, self._on_late = message, connection, on_late
        self.app, self.task = registry.app, registry.task(message.task)
        self.task_id, self.celery_options = message.task_id, _options_of(message)
        self.sent = self.arguments = arguments_of(registry, message.task, message.payload)
        self.run_headers, self.context = context_headers.split(message.headers)
        if self.context and (own := self.celery_options.get("headers")):
            self.context |= {name: own[name] for name in self.context if name in own}
        self._is_overridden = self.task is not None and is_overridden(self.task)
        has_patch = is_patched(self.app)
        # With Celery alone in between, the message comes at once, and nobody sees the result.
        self._is_direct = not (self._is_overridden or has_patch)
        has_hooks = has_patch or bool(signals.before_task_publish.receivers)
        self.isolation = Isolation(self.app, message, has_hooks)
        self.transactions = NO_TRANSACTIONS if self._is_direct else Transactions.of_this_thread()
        self.publications: list[Publication] = []
        self.other_task_ids: list[str] = []
        self._lock = threading.RLock()

    def make(self) -> None:
        self.isolation.call(self._apply_async, is_overridden=self._is_overridden)

    def _apply_async(self) -> None:
        self._given = message_format.as_sent(self.task, self.arguments)
        name, queue = self.message.task, self.message.queue or None
        send = self.task.apply_async if self.task else partial(self.app.send_task, name)
        # A tuple, as from `delay()`, since monitors show its repr.
        arguments = tuple(self.arguments[0]), self.arguments[1]
        options = {"queue": queue, "task_id": self.task_id, **self.celery_options}
        if self.run_headers:
            # A patch on `apply_async` may copy them to where the task will look.
            options["headers"] = {**self.run_headers, **(options.get("headers") or {})}
        if not self._is_direct:
            options["origin"] = self.origin()
        self.run(partial(send, *arguments, **options))
        error = self.reason.error if isinstance(self.reason, Declined) else None
        if self.task and error and error.type == "TypeError":
            # During a deploy, the arguments may be meant for another version of the task.
            send = _without_argument_check(self.task).apply_async
            self.run(partial(send, *arguments, **options))

    def envelope(self) -> dict[str, Any]:
        """Without an override, only a signal's handler may have changed the arguments."""
        found = (
            {}
            if self.sent == self._given
            else message_format.changes_between(self._given, self.sent)
        )
        return message_format.envelope(self.message.entries, found)

    def reuse_for(self, message: Message) -> Self:
        """Prepares a message that was made to be carried, and must be published after all.

        Its node has been queued again, so it needs a new envelope. Any `task-sent` event has left.
        """
        self.message, (body, options) = message, self.publications[0]
        self.publications = [Publication(((), self.envelope(), body[2]), options)]
        return self

    def settle(self) -> bool:
        """Comes last before the publishing, and tells whether there is a message to publish."""
        if isinstance(self.reason, Declined) and self.reason.error:
            # With no override, it is Celery that objects, and it always will.
            self.reason = self.reason.error
        return self.has_message

    def marked_arguments(self) -> Arguments:
        args, kwargs = MarkedArgs(self.arguments[0]), MarkedKwargs(self.arguments[1])
        args.call = kwargs.call = self
        return args, kwargs

    def origin(self) -> str:
        """The option that marks the call. Unlike a task id or headers, no override sets its own."""
        origin = Origin(message_format.origin(self.message.task, self.message.entries[0]))
        origin.call = self
        return origin

    def run(self, function: Callable[[], object]) -> None:
        """Calls a function that should send the message, and sets `has_message` and `reason`."""
        result, raised, self._has_returned = None, None, False
        token = current_call.set(self)
        try:
            result = compat.with_recent_settings(function)
        except Exception as error:
            raised = error
        finally:
            current_call.reset(token)
        # Another thread of the override's may be sending.
        with self._lock:
            self._has_returned = True
            self.has_message, self.reason = self._judge(result, raised)

    def _judge(self, result: object, raised: Exception | None) -> tuple[bool, Reason]:
        name = self.message.task
        if isinstance(raised, SoftTimeLimitExceeded):
            return bool(self.publications), None
        if self.has_called_body:
            return False, refusal(name, "runs the task itself")
        if self.sends > 1:
            return False, refusal(name, "sends the task more than once")
        if self._error:
            is_outage = isinstance(self._error, OSError | OperationalError | SoftTimeLimitExceeded)
            return False, None if is_outage else Failure.of(self._error)
        if self.publications:
            if raised:
                logger.error(
                    "The apply_async of %s raised after it had sent.", name, exc_info=raised
                )
            return True, None
        if self.sends:
            fault = "goes to an amqp class that ignores the producer it is given"
            return False, refusal(name, fault)
        if raised:
            failure = Failure.of(raised)
            if _is_decline(raised):
                return False, Declined(f"declined to send it: {failure.summary}")
            return False, Declined(f"raised {failure.summary}", failure)
        if getattr(result, "id", None) in self.other_task_ids:
            return False, refusal(name, "sends another task in its place")
        return False, Declined("declined to send it, as it does while another call holds its lock")

    def send_task(self, send: Callable[..., Any], app: Celery, options: dict[str, Any]) -> Any:
        """Raises nothing, since an override must not take the broker's trouble for its own."""
        with self._lock:
            is_late, result = self._has_returned, None
            self.sends += 1
            if self.sends == 1:
                token = current_call.set(None)
                try:
                    send = partial(send, **self._complete(app, options))
                    result = self.isolation.send_task(send)
                except Exception as error:
                    # kombu wraps whatever looks like an error of its transport.
                    cause = error.__cause__ if isinstance(error, OperationalError) else None
                    self._error = cause or error
                finally:
                    current_call.reset(token)
        if is_late and self.sends == 1:
            self._on_late(self)
        if self._is_direct:
            return None
        result = result or app.AsyncResult(self.task_id)
        result.__class__ = _harmless(result.__class__)
        return result

    def _complete(self, app: Celery, options: dict[str, Any]) -> dict[str, Any]:
        """Puts back the options that an override has dropped, and makes this the producer."""
        message = self.message
        for name, value in self.celery_options.items():
            if options.get(name) is None:
                options[name] = value
        producer = options.pop("producer", None) or options.pop("publisher", None)
        self.own_connection = options.pop("connection", None) or (producer and producer.connection)
        if self.own_connection is None and app is not self.app:
            self.own_connection = app.connection_for_write()
        self.task_id = options["task_id"] = options.get("task_id") or self.task_id
        if own := options.pop("headers", None) or {}:
            own = {k: v for k, v in own.items() if k not in self.context or v != self.context[k]}
        # Even empty ones would take the place of the route's.
        if headers := {**self.run_headers, **own, **self.headers}:
            options["headers"] = headers
        self.options = options
        ours = {"producer": self, "router": self, "ignore_result": True, "add_to_parent": False}
        self._router = options.get("router") or app.amqp.router
        if self._is_direct:
            ours["result_cls"] = shortcuts.UnseenResult
        elif self.isolation.backend and app is self.app:
            ours["result_cls"] = partial(app.AsyncResult, backend=self.isolation.backend)
        if message.queue and not options.get("queue"):
            ours["queue"] = message.queue
        if message.expires_in is not None:
            ours["expires"] = message.expires_in
        return options | ours

    def route(self, given: Any, name: str, args: Any, kwargs: Any, *more: Any) -> dict[str, Any]:
        """Adds what must not oust the route's own options: the context, for handlers to see."""
        options = dict(self._router.route(given, name, args, kwargs, *more))
        if self.context:
            options["headers"] = dict(options.get("headers") or {})
            context_headers.restore(options["headers"], self.context)
        # Copies, since a handler may change them once Celery has made their reprs.
        self._routed = args[:], dict(kwargs)
        if _HUGE_INT in self.message.payload:
            for option, text in reprs.for_unprintable(self.app, args, kwargs).items():
                if options.get(option) is None:
                    options[option] = text
        if self._is_direct:
            shortcuts.add_defaults(options, kwargs)
        return options

    def publish(self, body: Any, **options: Any) -> None:
        # The `task-sent` event comes this way too.
        if isinstance(body, tuple):
            self.sent = list(body[0]), dict(body[1])
            body = (), self.envelope(), body[2]
            if self.context:
                context_headers.restore(options["headers"], self.context)
            made = options["headers"], *self._routed, self.celery_options
            self.hides_arguments = reprs.are_hidden(self.app, *made)
            # kombu's default. Celery's router lets a None through, since we have named the queue.
            options["priority"] = options.get("priority") or 0
            options["declare"] = destinations.to_declare(self.app, options)
        self.publications.append(publication := Publication(body, options))
        if self.publish_now:
            self.publish_now(self, publication)


def _options_of(message: Message) -> dict[str, Any]:
    """Gives a copy, with the types that kombu's JSON carries."""
    if not message.options:
        return {}
    options = dict(message.options)
    if not SCALARS.issuperset(map(type, options.values())):
        options = json.loads(json.dumps(options))
    if isinstance(expires := options.get("expires"), str):
        options["expires"] = datetime.fromisoformat(expires)
    if "task_id" in options:
        options["task_id"] = message.task_id
    return options


@cache
def _harmless(result_class: type) -> type:
    """A result that is collected ends the subscription to its id, which the user's may need.

    It keeps its backend, since an override may hold on to it.
    """
    return type(result_class.__name__, (result_class,), {"__del__": lambda self: None})


def _without_argument_check(task: Task) -> Task:
    # Other threads use the task, and `copy` would give the same object.
    twin = object.__new__(type(task))
    vars(twin).update(vars(task), typing=False)
    return twin


def _is_decline(error: Exception) -> bool:
    """Whether an override's exception says that another call holds the lock."""
    return any(_DECLINING.search(kind.__name__) for kind in type(error).__mro__)
