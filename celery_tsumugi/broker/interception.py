"""Patches ``Celery.send_task`` to recognise a node's call, and detects other libraries' patches.

Whatever an override does with its options, it ends in ``send_task``. Calls outside runs pass
straight through.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Any, Protocol

from celery import Celery, Task, signals

from celery_tsumugi import compat
from celery_tsumugi.broker.isolation import has_own_amqp
from celery_tsumugi.errors import InvalidInputError
from celery_tsumugi.model.canvas import PASSED_ON, STAND_IN
from celery_tsumugi.model.messages import Message


class Call(Protocol):
    message: Message
    has_called_body: bool
    other_task_ids: list[str]

    def send_task(self, send: Callable[..., Any], app: Celery, options: dict[str, Any]) -> Any: ...


current_call: ContextVar[Call | None] = ContextVar("tsumugi_call", default=None)


class _Marked:
    """A value that leads back to its call, also when an override keeps it and sends it later."""

    call: Call

    def __reduce__(self) -> tuple[Any, ...]:
        plain = type(self).__bases__[1]
        return plain, (plain(self),)


class Origin(_Marked, str): ...


class MarkedArgs(_Marked, list[Any]): ...


class MarkedKwargs(_Marked, dict[str, Any]): ...


def is_overridden(task: Task) -> bool:
    return type(task).apply_async is not Task.apply_async or "apply_async" in vars(task)


def is_hooked(app: Celery) -> bool:
    """Whether any code but Celery's and ours has a hand in each message of this app."""
    return bool(signals.before_task_publish.receivers) or is_patched(app)


def is_patched(app: Celery) -> bool:
    """Whether such code stands in the call itself, where it may defer it or take its result."""
    if has_own_amqp(app) or "send_task" in vars(app):
        return True
    return _has_patch(Task.apply_async, type(app).send_task)


# `typed`, since a wrapper that wrapt has made equals the function inside it.
@lru_cache(maxsize=8, typed=True)
def _has_patch(apply_async: Any, send_task: Any) -> bool:
    return send_task is not install() or any(
        hasattr(function, "__wrapped__") or not function.__module__.startswith("celery.")
        for function in (apply_async, send_task.__wrapped__)
    )


def refuse_body(task: Task) -> None:
    """Stops an override that runs the task itself, which would be outside the run."""
    if (call := current_call.get()) and call.message.task == task.name:
        call.has_called_body = True
        raise RuntimeError(f"the apply_async of {task.name!r} may not run the task of a node")


def _find(name: str, *values: object) -> Call | None:
    if (call := current_call.get()) and call.message.task == name:
        return call
    for value in values:
        if isinstance(value, _Marked) and value.call.message.task == name:
            return value.call
    return None


@cache
def install() -> Any:
    """Gives the patch."""
    compat.wrap_send_task(_intercepting)
    return Celery.send_task


def _intercepting(original: Callable[..., Any]) -> Callable[..., Any]:
    def send_task(
        app: Celery, name: str, args: Any = None, kwargs: Any = None, *more: Any, **options: Any
    ) -> Any:
        origin = options.pop("origin") if isinstance(options.get("origin"), Origin) else None
        if call := _find(name, origin, kwargs, args):
            options |= zip(("countdown", "eta", "task_id", "producer"), more, strict=False)
            plain = args if isinstance(args, tuple) else list(args or ())
            send = partial(original, app, name, plain, dict(kwargs or {}))
            return call.send_task(send, app, options)
        if options.get("chain") or options.get("chord") or STAND_IN in options:
            _refuse_stand_ins(options)
        result = original(app, name, args, kwargs, *more, **options)
        if call := current_call.get():
            call.other_task_ids.append(result.id)
        return result

    return send_task


def _refuse_stand_ins(options: Mapping[str, Any]) -> None:
    """Refuses a call that carries a run's stand-ins. Otherwise the real steps would be lost."""
    steps = *(options.get("chain") or ()), options.get("chord"), {"options": options}
    if any(isinstance(step, dict) and STAND_IN in (step.get("options") or ()) for step in steps):
        raise InvalidInputError(PASSED_ON)
