"""Intercepts what a canvas sends, and what its tasks tell the result backend.

Nothing public says what a canvas would send, or lets another send it.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial, wraps
from typing import Any, Protocol

from celery import canvas
from celery.backends.base import Backend
from celery.result import AsyncResult

from celery_tsumugi.compat import settings
from celery_tsumugi.compat.functions import Function


class CanvasRecorder(Protocol):
    def apply(self, kind: str, original: Function, sig: Any, /, *args: Any, **more: Any) -> Any: ...
    def call(self, function: Callable[[], Any]) -> Any: ...
    def apply_chord(self, body: Any) -> None: ...
    def then(self, result: Any, weak: bool) -> None: ...
    def splice(self, sig: Any) -> None: ...


_CONTAINER_CLASSES = {"chain": canvas._chain, "group": canvas.group, "chord": canvas.chord}


def _patch(cls: type, name: str, current: Callable[[], Any], instead: Function) -> None:
    """Calls ``instead(found, original, ...)`` while ``current()`` finds something."""
    original = getattr(cls, name)

    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if (found := current()) is None:
            return original(*args, **kwargs)
        return instead(found, original, *args, **kwargs)

    setattr(cls, name, method)


@cache
def wrap_canvas(current: Callable[[], CanvasRecorder | None]) -> None:
    def apply(kind: str, recorder: CanvasRecorder, /, *args: Any, **options: Any) -> Any:
        return recorder.apply(kind, *args, **options)

    def call(recorder: CanvasRecorder, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return recorder.call(partial(original, *args, **kwargs))

    def freeze(recorder: CanvasRecorder, original: Function, sig: Any, **options: Any) -> Any:
        recorder.splice(sig)
        return original(sig, **options)

    def then(
        recorder: CanvasRecorder, _: Function, /, result: Any, *args: Any, weak: bool = False
    ) -> Any:
        # It would subscribe to each member's result, on the network.
        recorder.then(result, weak)
        return result.on_ready.then(*args)

    others = {"task": canvas.Signature, "map": canvas._basemap, "chunks": canvas.chunks}
    for kind, cls in (_CONTAINER_CLASSES | others).items():
        _patch(cls, "apply_async", current, partial(apply, kind))
    _patch(canvas.Signature, "__call__", current, call)
    _patch(canvas.group, "_freeze_group_tasks", current, freeze)
    _patch(AsyncResult, "then", current, then)
    settings.patch(recorder=current)


def wrap_chords(backend: Any, current: Callable[[], CanvasRecorder | None]) -> None:
    """Each backend has its own way to count a chord's members. A run needs none of them."""
    _wrap_chords_of(type(backend), current)  # type: ignore[arg-type]
    # Key-value backends that can count, such as memcached's, set the method on the instance.
    if (own := vars(backend).get("apply_chord")) and not hasattr(own, "__wrapped__"):
        _patch(backend, "apply_chord", current, lambda r, _, header, body, **o: r.apply_chord(body))


@cache
def _wrap_chords_of(backend: type, current: Callable[[], CanvasRecorder | None]) -> None:
    _patch(backend, "apply_chord", current, lambda r, _, b, header, body, **o: r.apply_chord(body))
    for name in "set_chord_size", "ensure_chords_allowed":
        _patch(backend, name, current, lambda *args, **kwargs: None)


@cache
def wrap_canvas_calls(around: Function) -> None:
    """Has chains, groups and chords call ``around(original, sig, ...)`` for ``apply_async``."""
    for cls in _CONTAINER_CLASSES.values():
        _patch(cls, "apply_async", lambda: True, lambda _, *a, **options: around(*a, **options))


def merged_call(sig: Any, args: Any, kwargs: Any, options: Mapping[str, Any]) -> Any:
    """What a task's signature would give ``apply_async``. ``clone`` copies each option, deeply."""
    given = {name: value for name, value in options.items() if value is not None}
    args, kwargs, merged = sig._merge(args, kwargs, given)
    return tuple(args), dict(kwargs), dict(merged)


@cache
def wrap_backends(current: Callable[[], Any], store: Function, errbacks: Function) -> None:
    """The tracer stores states and calls errbacks on the backend, and tells no hook of either."""
    _patch(Backend, "store_result", current, store)
    _patch(Backend, "_call_task_errbacks", current, errbacks)
