"""Keeps the context of whoever sends a message out of another caller's run.

Any thread of any process may send a node's message, also while it works for another run or another
user. Libraries keep such a context in context variables or in thread-locals, and copy it into each
message. So unless the sender is the caller of ``start()``, the message is made with empty context
variables. It is also made on a new thread, unless this one has just run a node of the same run.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from contextvars import Context, ContextVar, copy_context
from functools import lru_cache, partial
from typing import Any, TypeVar

from celery import Celery
from celery.app.amqp import AMQP

from celery_tsumugi import telemetry
from celery_tsumugi.blocks import contextmanager
from celery_tsumugi.broker import transactions
from celery_tsumugi.model.messages import Message

T = TypeVar("T")

_starting: ContextVar[str | None] = ContextVar("tsumugi_starting", default=None)
_continuing: ContextVar[str | None] = ContextVar("tsumugi_continuing", default=None)
_is_apart: ContextVar[bool] = ContextVar("tsumugi_is_apart", default=False)


@contextmanager
def starting(run_id: str) -> Iterator[None]:
    token = _starting.set(run_id)
    try:
        yield
    finally:
        _starting.reset(token)


def continue_with(run_id: str | None) -> None:
    """Says that a body of this run has just set up the thread with its hooks. None ends that."""
    _continuing.set(run_id)


def is_callers(message: Message) -> bool:
    """Whether this thread is starting the message's run, or a run above that."""
    return _starting.get() in (message.entries[0].run_id, *message.under)


# `app.amqp` takes a lock each time.
@lru_cache(maxsize=8)
def has_own_amqp(app: Celery) -> bool:
    return type(app.amqp) is not AMQP


class Isolation:
    """Decides where one message is made. It is created on the sender's thread."""

    def __init__(self, app: Celery, message: Message, is_hooked: bool) -> None:
        self._app, self._headers = app, message.headers
        runs = message.entries[0].run_id, *message.under
        self._is_callers = _starting.get() in runs
        self._is_foreign = not (self._is_callers or _continuing.get() in runs)
        self._hooks_need_thread = is_hooked and (
            self._is_foreign or (has_own_amqp(app) and not self._is_callers)
        )
        # The sender's, if a new thread may need one. Celery would open another for each thread.
        self.backend: Any = None

    def call(self, function: Callable[[], T], *, is_overridden: bool) -> T:
        """Calls an ``apply_async``, or what that has left for the commit of a transaction."""
        if tracing := telemetry.tracing():
            function = partial(_within, partial(tracing.within, self._headers), function)
        if self._is_callers:
            return function()
        needs_thread = self._is_foreign and (is_overridden or self._hooks_need_thread)
        if needs_thread or self._hooks_need_thread:
            self.backend = self._app.backend
        # An override may wait for the sender's transaction, which no other thread can see.
        if needs_thread and not transactions.is_any_open():
            function = partial(_on_new_thread, self._app, function)
        return Context().run(function)

    def send_task(self, send: Callable[[], T]) -> T:
        """Moves the hooks to a new thread, if they need one and the whole call has not moved."""
        if self._hooks_need_thread and not _is_apart.get():
            return _on_new_thread(self._app, send)
        return send()


def _within(trace: Callable[[], AbstractContextManager[object]], function: Callable[[], T]) -> T:
    with trace():
        return function()


def _on_new_thread(app: Celery, function: Callable[[], T]) -> T:
    """Calls a function with the current context variables, but with no thread-locals."""
    future: Future[T] = Future()

    def work() -> None:
        _is_apart.set(True)
        app.set_current()
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        with suppress(Exception):
            transactions.close_connections()

    # It is never joined, since a time limit must be able to end the wait for an override.
    run = copy_context().run
    threading.Thread(target=run, args=(work,), name="tsumugi-send", daemon=True).start()
    return future.result()
