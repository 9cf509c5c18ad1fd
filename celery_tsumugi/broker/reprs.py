"""Finds out whether the app hides a task's arguments through ``argsrepr`` or ``kwargsrepr``.

A route, an override, a handler or a patch may set those, so only a finished message tells. Pages
make no message, so the publisher notes the answer for each task in the store. Until then, they show
no arguments that such code might hide.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from celery import Celery
from celery.utils.saferepr import saferepr

from celery_tsumugi.broker.interception import is_hooked, is_overridden
from celery_tsumugi.broker.message_format import SCALARS
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys

# Celery's default, which is no setting before 5.7.
_LEVELS = 3
_TOO_LONG = "(too long to show)"

# What the store says of a task.
HIDDEN, SHOWN = "1", "0"


def are_hidden(
    app: Celery, headers: Mapping[str, Any], args: Any, kwargs: Any, known: Collection[str]
) -> bool | None:
    """``known`` are the options that the store has, and that pages heed anyway.

    Gives None if those keep it from telling what the app would have done.
    """
    for name, value, items in ("argsrepr", args, args), ("kwargsrepr", kwargs, kwargs.values()):
        text = headers.get(name)
        if not (name in known or _is_plain(text, value, items) or text == _usual(app, name, value)):
            return True
    return None if "argsrepr" in known or "kwargsrepr" in known else False


def for_unprintable(app: Celery, args: Any, kwargs: Any) -> dict[str, str]:
    """Gives the options that keep Celery from raising for an integer that is too long to print."""
    values = {"argsrepr": args, "kwargsrepr": kwargs}
    return {name: _TOO_LONG for name in values if _usual(app, name, values[name]) is _TOO_LONG}


def _is_plain(text: object, value: Any, items: Iterable[Any]) -> bool:
    """Is much quicker than `_usual`, and enough for most messages."""
    try:
        return SCALARS.issuperset(map(type, items)) and text == repr(value)
    except ValueError:
        return False


def _usual(app: Celery, name: str, value: Any) -> str:
    """Gives the header ``name`` as it is if the app does not set it."""
    longest = app.amqp.argsrepr_maxsize if name == "argsrepr" else app.amqp.kwargsrepr_maxsize
    levels = getattr(app.conf, "task_repr_maxlevels", _LEVELS)
    try:
        return str(saferepr(value, longest, maxlevels=levels))
    except ValueError:
        return _TOO_LONG


def may_be_hidden(registry: Registry, name: str) -> bool:
    """Whether the app has any code or route that could set the reprs in the task's messages."""
    app, task = registry.app, registry.task(name)
    if is_hooked(app) or (task and is_overridden(task)) or not registry.has_static_routes:
        return True
    route = app.amqp.router.lookup_route(name) or ()
    return "argsrepr" in route or "kwargsrepr" in route


def note(task: str, is_hidden: bool, draft: Draft) -> None:
    """One message that hides the arguments outweighs any that show them."""
    cell = keys.hides_arguments(task)
    if is_hidden:
        draft.data.put(keys.hides_arguments(), HIDDEN)
        draft.data.put(cell, HIDDEN)
    elif draft.data.read(cell) is None:
        draft.data.put(cell, SHOWN)
