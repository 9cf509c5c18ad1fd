"""Lends a task a ``request.chain``, and reads what the task has made of it.

The later steps are in the store and not in the message, so the list holds stand-ins for them. As in
Celery, its last item is the next step. A task may drop them all, and may add steps of its own.
"""

from typing import Any

from celery import Signature

from celery_tsumugi.errors import NonRecoverableError
from celery_tsumugi.model.canvas import STAND_IN

_ACCUMULATE = dict(Signature("celery.accumulate", immutable=True))
_CHANGED = (
    "the task has changed or moved a later step in self.request.chain. In a run it may only empty "
    "that list, or append() steps to run next. To choose what runs, call self.replace()."
)


def stand_in(in_canvas: bool) -> dict[str, Any]:
    """A canvas's cannot be sent. A flow's does nothing, since its node never had a real chain."""
    return {**_ACCUMULATE, "kwargs": {}, "options": {STAND_IN: True} if in_canvas else {}}


# To compare with. A task gets copies, since it may change them.
_OF_CANVAS, _OF_FLOW = stand_in(in_canvas=True), stand_in(in_canvas=False)


def lend(following: int, own: list[Any], in_canvas: bool) -> list[Any]:
    return [stand_in(in_canvas) for _ in range(following)] + own


def read(chain: Any, following: int) -> tuple[list[Any], bool]:
    """Gives the task's own steps, and tells whether it has dropped the later ones."""
    if not chain:
        return [], following > 0
    chain = list(chain)
    is_kept = chain[:following] in ([_OF_CANVAS] * following, [_OF_FLOW] * following)
    if is_kept and len(chain) == following:
        return [], False
    own = chain[following:] if is_kept else chain
    if strays := [step for step in own if not isinstance(step, dict)]:
        raise NonRecoverableError(
            f"self.request.chain takes only signatures, such as task.s(), but the task has put in "
            f"an object of the type {type(strays[0]).__name__}."
        )
    if any(map(_is_stand_in, own)):
        raise NonRecoverableError(_CHANGED)
    return own, not is_kept


def _is_stand_in(step: Any) -> bool:
    return bool(step.get("task") == _ACCUMULATE["task"] and step.get("immutable"))
