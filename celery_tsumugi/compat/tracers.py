"""Goes around Celery's tracer, since a signal cannot stop a task or change its arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

from billiard import einfo
from celery import Task
from celery.app import trace

from celery_tsumugi.compat.functions import Function

# Celery's function that runs one message: it takes a task id, args, kwargs and the request.
Tracer = Callable[..., Any]

_AROUND = "_tsumugi_around_tracer"


class _TracerSlot:
    """Celery assigns ``task.__trace__`` at times of its own, such as after each reconnect."""

    def __set__(self, task: Task, tracer: Tracer) -> None:
        vars(task)["__trace__"] = tracer

    def __get__(self, task: Task | None, owner: object = None) -> Tracer | None:
        if task is None:
            return None
        tracer, around = vars(task).get("__trace__"), vars(task).get(_AROUND)
        return partial(around, task, tracer) if tracer and around else tracer


def intercept_tracer(task: Task, around: Function) -> None:
    """Has a worker call ``around(task, tracer, ...)`` in place of ``tracer(...)``."""
    vars(task)[_AROUND] = around
    type(task).__trace__ = _TracerSlot()


def tracer_of(task: Task) -> Tracer:
    """Celery's own tracer, made now if the task was registered after Celery made the others."""
    if not vars(task).get("__trace__"):
        task.__trace__ = trace.build_tracer(task.name, task, app=task.app)
    tracer: Tracer = vars(task)["__trace__"]
    return tracer


def eager_tracer(task: Task) -> Tracer:
    """``Task.apply`` would make a request of its own, and repeat a retry at once."""
    tracer: Tracer = trace.build_tracer(task.name, task, eager=True, app=task.app)
    return tracer


def trace_result(error: Exception, task_state: str) -> Any:
    """What a tracer returns for a task that has raised. The pool expects it also from us."""
    try:
        raise error
    except Exception:
        return trace.trace_ok_t(einfo.ExceptionInfo(), trace.TraceInfo(task_state, error), 0, None)


def state_in(result: Any) -> str | None:
    """The state in a tracer's result, or None if the task has succeeded."""
    return getattr(result.info, "state", None)


def success_in(result: Any) -> tuple[str | None, float | None]:
    """The repr of the value in a tracer's result, and the seconds that the task has taken."""
    return result.retstr, result.runtime


def exception_info_in(result: Any) -> Any:
    """What the pool hands to ``Request.on_failure``, or None if the task has succeeded."""
    return result.retval if result.info else None


def error_in(result: Any) -> BaseException | None:
    error = getattr(result.info, "retval", None)
    return error if isinstance(error, BaseException) else None
