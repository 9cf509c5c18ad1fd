"""Fits a Celery task to run as a node. Outside a run, every patch passes straight through.

The claim goes around Celery's *tracer*, so that a dropped delivery fires no hook or signal, and
all hooks see the real arguments. The outcome is taken around ``__call__``, inside the tracer, so
that Celery and the run agree on it.
"""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from celery import Task

from celery_tsumugi.body import execution
from celery_tsumugi.body.attempt import Attempt, current_attempt
from celery_tsumugi.body.coroutines import run_to_end
from celery_tsumugi.broker import message_format
from celery_tsumugi.broker.overrides import capture
from celery_tsumugi.errors import NonRecoverableError
from celery_tsumugi.model import keys

Tracer = Callable[..., Any]
Deliver = Callable[[Task, str, dict[str, Any], dict[str, Any]], Any]

_FITTED = "_tsumugi_fitted"
_DELIVER = "_tsumugi_deliver"
_TRACER = "__trace__"


def fit(task: Task) -> None:
    """Idempotent. Tracers that Celery builds afterwards call the wrapper."""
    cls = type(task)
    if _FITTED not in vars(cls):
        setattr(cls, _FITTED, True)
        for name, patch in _PATCHES.items():
            setattr(cls, name, _patched(cls, name, patch))
    if _FITTED not in vars(task):
        vars(task)[_FITTED] = True
        retries = "_orig_run" in vars(task)
        if task._dump_pydantic_arguments:
            _note_undumped(task, "_orig_run" if retries else "run")
        is_async = inspect.iscoroutinefunction
        if retries and is_async(inspect.unwrap(task._orig_run, stop=is_async)):
            # `autoretry_for` must see what the coroutine raises.
            task._orig_run = _awaiting(task, task._orig_run)


def intercept(task: Task, deliver: Deliver) -> None:
    """Has ``deliver`` handle the node messages that reach this task."""
    fit(task)
    vars(task)[_DELIVER] = deliver
    type(task).__trace__ = _TracerSlot()


def plain_tracer(task: Task) -> Tracer | None:
    tracer: Tracer | None = vars(task).get(_TRACER)
    return tracer


class _TracerSlot:
    """Celery assigns ``task.__trace__`` at times of its own, such as after each reconnect."""

    def __set__(self, task: Task, tracer: Tracer) -> None:
        vars(task)[_TRACER] = tracer

    def __get__(self, task: Task | None, owner: object = None) -> Tracer | None:
        if task is None:
            return None
        tracer = plain_tracer(task)
        return partial(_trace, task, tracer) if tracer and _DELIVER in vars(task) else tracer


def _trace(
    task: Task, tracer: Tracer, uuid: str, args: Any, kwargs: Any, request: Any = None
) -> Any:
    if message_format.is_node(kwargs) or message_format.stray_entry(task.name, request):
        return vars(task)[_DELIVER](task, uuid, kwargs, request)
    return tracer(uuid, args, kwargs, request)


def _patched(cls: type, name: str, patch: Callable[..., Any]) -> Callable[..., Any]:
    own = vars(cls).get(name)

    def method(self: Task, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up late, because a worker patches `Task.__call__` too.
        original = own.__get__(self, cls) if own else getattr(super(cls, self), name)
        return patch(self, original, args, kwargs)

    method.__name__ = name
    return method


def _attempt_of(task: Task) -> Attempt | None:
    attempt = current_attempt.get()
    if attempt and attempt.task is task and attempt.task_id == task.request.id:
        return attempt
    return None


def _call(task: Task, original: Any, args: Any, kwargs: Any) -> Any:
    capture.refuse_body(task)
    attempt = _attempt_of(task)
    if attempt is None or attempt.entered:
        return original(*args, **kwargs)
    attempt.entered = True
    return execution.call(attempt, partial(original, *args, **kwargs))


def _signature_from_request(task: Task, original: Any, args: Any, kwargs: Any) -> Any:
    """``retry()`` sends this signature before it raises. In a run, a timer does the sending."""
    signature = original(*args, **kwargs)
    if attempt := _attempt_of(task):
        if capture.is_overridden(task):
            _undo_changes(attempt, signature)
        signature.apply_async = lambda: setattr(attempt, "retry", signature)
    elif message_format.is_node(signature.kwargs):
        # From the main process, for `retry_on_worker_lost`; the death report covers it.
        signature.apply_async = lambda: None
    return signature


def _undo_changes(attempt: Attempt, signature: Any) -> None:
    """A retry with the same arguments stores them as they were before the override saw them."""
    request, node = attempt.task.request, attempt.node
    if (list(signature.args), signature.kwargs) == (list(request.args), request.kwargs):
        payload = attempt.commit(lambda draft, _: draft.peek(keys.payload(node.run.id, node.id)))
        if payload:
            signature.args, signature.kwargs = attempt.registry.arguments(node.task, payload)


def _replace(task: Task, original: Any, args: Any, kwargs: Any) -> Any:
    if _attempt_of(task):
        raise NonRecoverableError(
            "replace() cannot be used in a run: use context().spawn(...) or a subflow"
        )
    return original(*args, **kwargs)


def _awaiting(task: Task, run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        coroutine = run(*args, **kwargs)
        return run_to_end(coroutine) if _attempt_of(task) else coroutine

    return wrapper


def _note_undumped(task: Task, name: str) -> None:
    """``pydantic=True`` dumps a returned model, and no dump gives back every model as it was."""

    def noting(call: Callable[..., Any], field: str) -> Callable[..., Any]:
        @wraps(call)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            value = call(*args, **kwargs)
            if attempt := _attempt_of(task):
                setattr(attempt, field, value)
            return value

        return wrapper

    # Celery's wrapper has the function, and `pydantic_dump_kwargs`, only in its closure.
    dumping = type(task).run
    # Whoever has said how to dump wants the dump.
    if inspect.getclosurevars(dumping).nonlocals.get("dump_kwargs") != {"mode": "json"}:
        return
    for cell in dumping.__closure__:
        if cell.cell_contents is task._decorated_fun:
            cell.cell_contents = noting(task._decorated_fun, "undumped")
            setattr(task, name, noting(getattr(task, name), "dumped"))


_PATCHES = {
    "__call__": _call,
    "signature_from_request": _signature_from_request,
    "replace": _replace,
}
