"""Finds out whether the app hides a task's arguments through ``argsrepr`` or ``kwargsrepr``.

A route, an override, a handler or a patch may set those, so only a finished message tells. Pages
make no message, so the publisher notes such a task in the store for them.
"""

from collections.abc import Collection, Mapping
from typing import Any

from celery import Celery
from celery.utils.saferepr import saferepr

from celery_tsumugi.broker.message_format import SCALARS
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys

# Celery's default, which is no setting before 5.7.
_LEVELS = 3


def are_hidden(
    app: Celery, headers: Mapping[str, Any], args: Any, kwargs: Any, known: Collection[str]
) -> bool:
    """``known`` are the options that the store has, and that pages heed anyway."""
    for name, value, items in ("argsrepr", args, args), ("kwargsrepr", kwargs, kwargs.values()):
        text = headers.get(name)
        # The first test is much the quicker.
        if name in known or (SCALARS.issuperset(map(type, items)) and text == repr(value)):
            continue
        longest = app.amqp.argsrepr_maxsize if value is args else app.amqp.kwargsrepr_maxsize
        levels = getattr(app.conf, "task_repr_maxlevels", _LEVELS)
        if text != saferepr(value, longest, maxlevels=levels):
            return True
    return False


def note_hidden(task: str, draft: Draft) -> None:
    draft.data.put(keys.hides_arguments(), "1")
    draft.data.put(keys.hides_arguments(task), "1")
