"""Finds the requests that a worker's main process holds, and hooks into how they end."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from traceback import walk_tb
from types import SimpleNamespace
from typing import Any

from billiard import einfo
from celery import Task, signals, states
from celery.app import trace
from celery.exceptions import TimeLimitExceeded
from celery.utils.imports import symbol_by_name
from celery.worker import request, state, strategy

from celery_tsumugi.compat.functions import Function, is_replaced, names_in
from celery_tsumugi.compat.tracers import trace_result

_TIMEOUT_NAMES = names_in(request.Request.on_timeout)


class Request(request.Request):  # type: ignore[misc]
    """Adds hooks. Celery's signals come too late to defer its handling, and lack the process id.

    Each hook must call ``handle`` with a request, now or later, for Celery to do its part. It need
    not be this one, since another may stand in for a carried node.
    """

    def on_cancelled(self, handle: Function) -> None:
        handle(self)

    def on_revoked(self, handle: Function, terminated: bool, expired: bool) -> None:
        handle(self)

    def on_hard_timeout(self, timeout: float) -> None:
        """Also calls the task's hooks, which may release a lock. Celery does so only from 5.7."""
        super().on_timeout(False, timeout)
        if is_replaced(request.Request.on_timeout):
            # What Celery does cannot be seen, and a hook must not run twice.
            return
        error, task = TimeLimitExceeded(timeout), self.task
        if "on_failure" not in _TIMEOUT_NAMES:
            exc_info = trace_result(error, states.FAILURE).retval
            task.on_failure(error, self.id, self.args, self.kwargs, exc_info)
        if "after_return" not in _TIMEOUT_NAMES:
            task.after_return(states.FAILURE, error, self.id, self.args, self.kwargs, None)

    def mark_ready(self) -> None:
        """Ends the worker's hold on it. Celery does so only in the handling that we defer."""
        state.task_ready(self)

    def discard(self, *, expired: bool) -> Function:
        """Ends a revoked message as Celery does, but stores no state, and gives the signal to send.

        Before 5.7, an acknowledgement from another thread waits for the event loop's next poll,
        and an event from there may be lost.
        """
        how = {"terminated": False, "signum": None, "expired": expired}
        self.mark_ready()
        self.send_event("task-revoked", **how)
        self.acknowledge()
        return lambda: signals.task_revoked.send(self.task, request=self._context, **how)

    def set_arguments(self, args: Any, kwargs: Any) -> None:
        """For the hooks that Celery calls in this process. The properties are read-only."""
        self._args, self._kwargs = args, kwargs
        self.request_dict.update(args=args, kwargs=kwargs)
        self.__dict__.pop("_context", None)

    def _announce_cancelled(self, *args: Any, **kwargs: Any) -> None:
        self._already_cancelled = True
        self.on_cancelled(lambda chosen: chosen._pass_on_cancelled(*args, **kwargs))

    def _pass_on_cancelled(self, *args: Any, **kwargs: Any) -> None:
        super()._announce_cancelled(*args, **kwargs)

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        self._already_revoked = True
        how = reason, terminated, signum, expired
        self.on_revoked(lambda chosen: chosen._pass_on_revoked(*how), terminated, expired)

    def _pass_on_revoked(self, *how: Any) -> None:
        super()._announce_revoked(*how)


def exception_in(exc_info: Any) -> Any:
    """billiard wraps an exception that has come from another process."""
    error = exc_info.exception
    return error.exc if isinstance(error, einfo.ExceptionWithTraceback) else error


def raising_module(error: BaseException) -> str | None:
    """The name of the module that raised it. In a pool process, billiard wraps ``sys.exit``."""
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    places = [(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames]
    return [place for place in places if place != ("billiard.pool", "exit")][-1][0]


def active_requests() -> list[Any]:
    """Those that are running. ``inspect`` would need the broker and the event loop."""
    while True:
        # The main thread may change them meanwhile.
        with suppress(RuntimeError):
            return list(state.active_requests)


def held_requests(consumer: Any) -> list[Any]:
    """All that the worker has received. ``inspect`` would need the broker and the event loop."""
    while True:
        try:
            # Not `state.requests`: before 5.7, it keeps those that a lost connection has dropped.
            held = [*state.reserved_requests, *state.active_requests]
            held += getattr(state, "scheduled_requests", ())
            # Tasks with a `rate_limit` wait here.
            for bucket in getattr(consumer, "task_buckets", {}).values():
                held += [waiting for waiting, _ in bucket.contents] if bucket else []
        except RuntimeError:
            # The main thread has changed them meanwhile.
            continue
        return held


def request_without_message(
    kind: Function,
    task: Task,
    fields: Mapping[str, Any],
    arguments: tuple[Sequence[Any], Mapping[str, Any]],
    **options: Any,
) -> Any:
    """Makes a request of the class ``kind``. ``fields`` are those of a ``task.request``."""
    message = SimpleNamespace(
        delivery_info=fields["delivery_info"], properties=fields.get("properties")
    )
    contents = {"headers": {**fields, "task": task.name}, "body": (*arguments, {}), "decoded": True}
    return kind(message, app=task.app, task=task, **contents, **options)


def log_received(context: Mapping[str, Any]) -> None:
    """Writes the line that the main process writes for each message."""
    if strategy.logger.isEnabledFor(logging.INFO):
        strategy.logger.info(trace.LOG_RECEIVED, context, extra={"data": context})


def log_soft_timeout(seconds: float, task: str, task_id: str) -> None:
    """Writes the line that ``Request.on_timeout`` writes, for a task that has no request."""
    request.logger.warning("Soft time limit (%ss) exceeded for %s[%s]", seconds, task, task_id)


def has_own_handling(task: Task) -> bool:
    """Whether the task has a strategy or a request class other than Celery's and ours."""
    return task.Strategy != Task.Strategy or _is_users_request(task.Request)


@cache
def _is_users_request(request_class: Any) -> bool:
    modules = (cls.__module__ for cls in symbol_by_name(request_class).__mro__)
    return any(m.partition(".")[0] not in ("builtins", "celery", "celery_tsumugi") for m in modules)
