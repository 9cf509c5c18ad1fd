"""Patches a Celery task so that it can run as a node. Outside a run, the task behaves as before.

The claim goes around Celery's *tracer*, so that a dropped delivery fires no hook or signal, and
all hooks see the real arguments. The outcome is taken around ``__call__``, inside the tracer, so
that Celery and the run agree on it.
"""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from celery import Task

from celery_tsumugi import compat
from celery_tsumugi.body import backend_states, canvas, execution, replacing
from celery_tsumugi.body.attempt import Attempt, current_attempt
from celery_tsumugi.body.coroutines import run_to_end, running_loop
from celery_tsumugi.broker import interception, message_format

Deliver = Callable[[Task, str, dict[str, Any], dict[str, Any]], Any]

_PATCHED = "_tsumugi_patched"


def patch(task: Task) -> None:
    """May be called again. Only tracers that Celery builds afterwards call the patches."""
    backend_states.install()
    cls = type(task)
    if _PATCHED not in vars(cls):
        setattr(cls, _PATCHED, True)
        for name, around in _PATCHES.items():
            setattr(cls, name, _patched(cls, name, around))
    if _PATCHED not in vars(task):
        vars(task)[_PATCHED] = True
        if compat.has_default_pydantic_dump(task):
            # A dump loses secrets and types, so the run stores the returned model itself.
            compat.wrap_pydantic_function(task, partial(_noting, task, "undumped"))
            compat.wrap_inner_run(task, partial(_noting, task, "dumped"))
        is_async = inspect.iscoroutinefunction
        body = inspect.unwrap(compat.inner_run(task), stop=is_async)
        if is_async(body):
            # `autoretry_for` and a base class's `__call__` must enclose the whole coroutine.
            compat.wrap_inner_run(task, partial(_awaiting, task))


def intercept(task: Task, deliver: Deliver) -> None:
    """Has ``deliver`` handle the node messages that reach this task."""
    patch(task)

    def around(
        task: Task, tracer: compat.Tracer, uuid: str, args: Any, kwargs: Any, request: Any = None
    ) -> Any:
        if message_format.is_node(kwargs) or message_format.stray_entry(task.name, request):
            return deliver(task, uuid, kwargs, request)
        return tracer(uuid, args, kwargs, request)

    compat.intercept_tracer(task, around)


def _patched(cls: type, name: str, around: Callable[..., Any]) -> Callable[..., Any]:
    own = vars(cls).get(name)

    def method(self: Task, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up late, because a worker patches `Task.__call__` too.
        original = own.__get__(self, cls) if own else getattr(super(cls, self), name)
        return around(self, original, args, kwargs)

    method.__name__ = name
    return method


def _attempt_of(task: Task) -> Attempt | None:
    attempt = current_attempt.get()
    if attempt and attempt.task is task and attempt.task_id == task.request.id:
        return attempt
    return None


def _call(task: Task, original: Any, args: Any, kwargs: Any) -> Any:
    interception.refuse_body(task)
    attempt = _attempt_of(task)
    if attempt is None or attempt.entered:
        return original(*args, **kwargs)
    attempt.entered = True
    return execution.call(attempt, partial(original, *args, **kwargs))


def _signature_from_request(task: Task, original: Any, args: Any, kwargs: Any) -> Any:
    """``retry()`` sends this signature before it raises. In a run, a timer does the sending."""
    signature = original(*args, **kwargs)
    if attempt := _attempt_of(task):
        if interception.is_overridden(task):
            _undo_changes(attempt, signature)
        signature.apply_async = lambda: setattr(attempt, "retry", signature)
    elif message_format.is_node(signature.kwargs) or _is_of_lost_node(*args, **kwargs):
        # From the main process, for `retry_on_worker_lost`; the death report covers it.
        signature.apply_async = lambda: None
    return signature


def _is_of_lost_node(request: Any = None, *_: Any, **__: Any) -> bool:
    return bool(getattr(request, message_format.LOST_NODE, False))


def _undo_changes(attempt: Attempt, signature: Any) -> None:
    """A retry with the same arguments stores them as they were before the override saw them."""
    request, name = attempt.task.request, attempt.node.task
    if (list(signature.args), signature.kwargs) == (list(request.args), request.kwargs):
        signature.args, signature.kwargs = attempt.registry.arguments(name, attempt.payload)


def _push_request(task: Task, original: Any, args: Any, kwargs: Any) -> Any:
    """Outside a worker, ``Task.__call__`` would hide the tracer's request behind another."""
    if (attempt := _attempt_of(task)) is None:
        return original(*args, **kwargs)
    if attempt.celery.shares_request:
        return original(*args, **vars(task.request) | kwargs)
    attempt.celery.shares_request = True
    return task.request_stack.push(task.request)


def _replace(task: Task, original: Any, args: Any, kwargs: Any) -> Any:
    if attempt := _attempt_of(task):
        return replacing.replace(attempt, original, *args, **kwargs)
    return original(*args, **kwargs)


def _add_to_chord(task: Task, original: Any, args: Any, kwargs: Any) -> Any:
    if attempt := _attempt_of(task):
        return canvas.add_to_chord(attempt, *args, **kwargs)
    return original(*args, **kwargs)


def _awaiting(task: Task, run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        coroutine = run(*args, **kwargs)
        # With a loop running, the body is calling its own task.
        is_body = _attempt_of(task) and not running_loop()
        return run_to_end(coroutine) if is_body else coroutine

    return wrapper


def _noting(task: Task, field: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps what the function returns in a field of the attempt."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        value = function(*args, **kwargs)
        if attempt := _attempt_of(task):
            setattr(attempt, field, value)
        return value

    return wrapper


_PATCHES = {
    "__call__": _call,
    "signature_from_request": _signature_from_request,
    "push_request": _push_request,
    "replace": _replace,
    "add_to_chord": _add_to_chord,
}
