"""Implements ``tsumugi_durable_canvas``: a call of a chain, a group or a chord starts a run.

Celery makes such calls too, to go on with a canvas that is not a run: for the rest of a chain, a
chord's body, a link or a replacement. Those stay Celery's, since their other half is. So does a
canvas that pickles, whose values a run might be unable to pass on.
"""

import inspect
import logging
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from celery import Celery, Signature, Task

from celery_tsumugi import compat
from celery_tsumugi.api import starting
from celery_tsumugi.definition.canvas import planning, recorder, serializing
from celery_tsumugi.definition.canvas.recorder import Recorder, is_recording, sends_in
from celery_tsumugi.model.settings import has_durable_canvas
from celery_tsumugi.runtime import Runtime

logger = logging.getLogger("celery_tsumugi")

_RUNTIME = "_tsumugi_runtime"
# Between a caller and us stand `delay()`, `__call__` and their like.
_PASSING_ON = "celery.canvas", "celery.local", compat.canvases.__name__, __name__
_CELERY = "celery", "kombu"
# Set while Celery applies the parts of a canvas that is left to it.
_is_left: ContextVar[bool] = ContextVar("tsumugi_canvas_is_left", default=False)


def install(app: Celery, runtime: Callable[[], Runtime]) -> None:
    setattr(app, _RUNTIME, runtime)
    # First, so that a call which we pass on reaches the recorder.
    recorder.install()
    compat.wrap_canvas_calls(_apply_async)


def runtime_of(app: Celery) -> Runtime | None:
    find: Callable[[], Runtime] | None = getattr(app, _RUNTIME, None)
    return find() if find else None


def _apply_async(
    original: Callable[..., Any], sig: Signature, /, *args: Any, **options: Any
) -> Any:
    call = partial(original, sig, *args, **options)
    if is_recording() or _is_left.get():
        return call()
    app = sig.app
    runtime = runtime_of(app)
    is_on = runtime and has_durable_canvas(app.conf) and not app.conf.task_always_eager
    if runtime and is_on and not _is_under_way({**sig.options, **options}):
        if (name := _pickling_task(runtime, sig, args, options)) is None:
            return _start(runtime, call)
        _warn_of_pickle(name)
    token = _is_left.set(True)
    try:
        return call()
    finally:
        _is_left.reset(token)


def _pickling_task(runtime: Runtime, sig: Signature, args: Any, options: Any) -> str | None:
    """Only a task's result would show whether it needs pickle, and by then it is too late."""
    if serializing.is_pickle(options.get("serializer") or sig.options.get("serializer")):
        return str(sig.task)
    # A chord that is called gets its body among the keywords.
    keywords = (args[1] if args[1:] else options.get("kwargs")) or {}
    body = keywords.get("body") if sig.subtask_type == "chord" else None
    return planning.pickling_task(runtime.registry, sig, options, body)


@cache
def _warn_of_pickle(name: str) -> None:
    logger.warning(
        "Canvases with %r are not durable: it uses the pickle serializer, and a run never stores "
        "a pickle. Give it another serializer or, if its values are plain, use tsumugi.start().",
        name,
    )


def _start(runtime: Runtime, call: Callable[[], Any]) -> Any:
    registry = runtime.registry
    recording = Recorder(registry.app)
    with planning.bounded():
        result = recording.run(call)
        steps = recording.calls[0]
        if not any(sends_in(steps)):
            return result
        launch, pieces = planning.launch(registry, steps, result, None, {})
    # Before anything is sent, since a group within a group never hears of an earlier result.
    recording.watch(result if runtime.has_workers else None)
    run_id = f"{launch.shape.name}:{starting.new_id()}"
    starting.start(runtime, run_id, launch, False, pieces)
    return result


def _is_under_way(options: dict[str, Any]) -> bool:
    """Celery passes nothing that marks a chord's body, so only the stack tells who is calling."""
    if options.get("chord") or options.get("chain"):
        return True
    frame, caller = inspect.currentframe(), None
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if caller is None and module not in _PASSING_ON:
            caller = module
            is_backend = compat.is_result_backend(frame.f_locals.get("self"))
            if is_backend or module.partition(".")[0] in _CELERY:
                return True
        # A task's own `on_replace` may stand between.
        if frame.f_code is Task.replace.__code__:
            return True
    return False
