"""Calls a task's ``apply_async`` for a node, and catches the message that comes out.

Overrides, routers, signals and monitors all see the real arguments. Whatever an override does with
its options, it ends in ``Celery.send_task``. A patch there recognises the node's call and hands
Celery a producer that wraps the body in the node's envelope. Other calls pass straight through.
"""

import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeVar

from celery import Celery, Task
from kombu import Connection
from kombu.exceptions import OperationalError

from celery_tsumugi import compat
from celery_tsumugi.broker import destinations, message_format, tenants
from celery_tsumugi.broker.connections import Publication
from celery_tsumugi.model.messages import Message

T = TypeVar("T")

_current: ContextVar["Call | None"] = ContextVar("tsumugi_call", default=None)


class _Marked:
    """Leads back to its call, also when an override keeps it and sends it later."""

    call: "Call"

    def __reduce__(self) -> tuple[Any, ...]:
        plain = type(self).__bases__[1]
        return plain, (plain(self),)


class _Origin(_Marked, str): ...


class _Args(_Marked, list[Any]): ...


class _Kwargs(_Marked, dict[str, Any]): ...


def is_overridden(task: Task) -> bool:
    return type(task).apply_async is not Task.apply_async or "apply_async" in vars(task)


class Call:
    """One call of ``apply_async``. To Celery it is the producer."""

    def __init__(
        self,
        app: Celery,
        message: Message,
        arguments: message_format.Arguments,
        connection: Connection,
        task_id: str,
        envelop: Callable[["Call"], dict[str, Any]],
    ) -> None:
        self.app = app
        self.message = message
        self.task_id = task_id
        self.arguments = arguments
        self.connection = connection
        self._envelop = envelop
        # Headers that take the place of the override's.
        self.headers: Mapping[str, Any] = {}
        # Called with each letter, before Celery's `after_task_publish`.
        self.on_publication: Callable[[Publication], None] | None = None
        # Called when the message comes after `apply_async` has returned.
        self.on_late: Callable[[Call], None] = lambda call: None
        # What reached `send_task`, and what came of it.
        self.sends = 0
        self.options: dict[str, Any] = {}
        self.own_connection: Connection | None = None
        self.sent = arguments
        self.envelope: dict[str, Any] = {}
        self.publications: list[Publication] = []
        self.error: BaseException | None = None
        # The ids of other tasks that the override has sent.
        self.others: list[str] = []
        self.has_called_body = False
        self.has_returned = False
        self.lock = threading.RLock()

    def marked(self) -> tuple[list[Any], dict[str, Any]]:
        """The arguments to give to an override."""
        args, kwargs = _Args(self.arguments[0]), _Kwargs(self.arguments[1])
        args.call = kwargs.call = self
        return args, kwargs

    def origin(self) -> str:
        """The option that marks the call. Unlike a task id or headers, no override sets its own."""
        origin = _Origin(message_format.origin(self.message.task, self.message.entries[0]))
        origin.call = self
        return origin

    def run(self, function: Callable[[], T]) -> T:
        self.has_returned = False
        token = _current.set(self)
        try:
            return function()
        finally:
            _current.reset(token)

    def send_task(self, send: Callable[..., Any], app: Celery, options: dict[str, Any]) -> Any:
        """Raises nothing: an override must not take the broker's trouble for its own."""
        with self.lock:
            is_late = self.has_returned
            self.sends += 1
            result = None
            if self.sends == 1:
                token = _current.set(None)
                try:
                    options = self._complete(app, options)
                    result = tenants.send(app, self.message, lambda: send(**options))
                except Exception as error:
                    # kombu wraps whatever looks like an error of its transport.
                    self.error = (
                        (error.__cause__ or error) if isinstance(error, OperationalError) else error
                    )
                finally:
                    _current.reset(token)
        if is_late and self.sends == 1:
            self.on_late(self)
        return result or app.AsyncResult(self.task_id)

    def _complete(self, app: Celery, options: dict[str, Any]) -> dict[str, Any]:
        """Puts back what an override has dropped, and takes over the way to the broker."""
        message = self.message
        producer = options.pop("producer", None) or options.pop("publisher", None)
        self.own_connection = options.pop("connection", None) or (producer and producer.connection)
        if self.own_connection is None and app is not self.app:
            self.own_connection = app.connection_for_write()
        self.task_id = options["task_id"] = options.get("task_id") or self.task_id
        own = options.pop("headers", None) or {}
        headers = {**(message.headers or {}), **own, **self.headers}
        # Even empty ones would take the place of the route's.
        if headers:
            options["headers"] = headers
        self.options = options
        ours = {"producer": self, "ignore_result": True, "add_to_parent": False}
        if message.queue and not options.get("queue"):
            ours["queue"] = message.queue
        if message.expires_in is not None:
            ours["expires"] = message.expires_in
        if '{"$":["int",' in message.payload:
            # Celery's repr of the arguments raises for an integer that is too long to print.
            ours |= {"argsrepr": "(...)", "kwargsrepr": "{...}"}
        return options | ours

    def publish(self, body: Any, **options: Any) -> None:
        # The `task-sent` event comes this way too.
        if isinstance(body, tuple):
            self.sent = list(body[0]), dict(body[1])
            self.envelope = self._envelop(self)
            body = (), self.envelope, body[2]
            options["declare"] = destinations.to_declare(self.app, options)
        self.publications.append(publication := Publication(body, options))
        if self.on_publication:
            self.on_publication(publication)


def refuse_body(task: Task) -> None:
    """An override that runs the task itself would run it outside the run."""
    if (call := _current.get()) and call.message.task == task.name:
        call.has_called_body = True
        raise RuntimeError(f"the apply_async of {task.name!r} may not run the task of a node")


def _find(name: str, args: Any, kwargs: Any, origin: Any) -> Call | None:
    if (call := _current.get()) and call.message.task == name:
        return call
    for value in origin, kwargs, args:
        if isinstance(value, _Marked) and value.call.message.task == name:
            return value.call
    return None


@cache
def install() -> None:
    compat.wrap_send_task(_intercepting)


def _intercepting(original: Callable[..., Any]) -> Callable[..., Any]:
    def send_task(
        app: Celery, name: str, args: Any = None, kwargs: Any = None, *more: Any, **options: Any
    ) -> Any:
        origin = options.pop("origin") if isinstance(options.get("origin"), _Origin) else None
        if call := _find(name, args, kwargs, origin):
            options |= zip(("countdown", "eta", "task_id", "producer"), more, strict=False)
            send = partial(original, app, name, list(args or ()), dict(kwargs or {}))
            return call.send_task(send, app, options)
        result = original(app, name, args, kwargs, *more, **options)
        if call := _current.get():
            call.others.append(result.id)
        return result

    return send_task
