"""Finds out whether the app hides a task's arguments through ``argsrepr`` or ``kwargsrepr``.

A route, an override, a handler or a patch may set those, so only a finished message tells. Pages
make no message, so the publisher notes the answer for each task in the store. Until then, they show
no arguments that such code might hide.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

from celery import Celery
from celery.utils.saferepr import saferepr

from celery_tsumugi.broker import transactions
from celery_tsumugi.broker.interception import is_hooked, is_overridden
from celery_tsumugi.broker.message_format import SCALARS
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.errors import TsumugiError
from celery_tsumugi.model import keys

logger = logging.getLogger("celery_tsumugi")

# Celery's default, which is no setting before 5.7.
_LEVELS = 3
_TOO_LONG = "(too long to show)"

# What the store says of a task.
HIDDEN, SHOWN = "1", "0"


def are_hidden(
    app: Celery, headers: Mapping[str, Any], args: Any, kwargs: Any, known: Collection[str]
) -> bool | None:
    """``known`` are the options that the store has, and that pages heed anyway.

    Gives None if such an option, or a value that cannot be printed, has taken a repr's place.
    What the app would have done cannot be seen then.
    """
    is_replaced = False
    for name, value, items in ("argsrepr", args, args), ("kwargsrepr", kwargs, kwargs.values()):
        text = headers.get(name)
        if name in known or text == _TOO_LONG:
            is_replaced = True
        elif not (_is_plain_repr(text, value, items) or text == _usual(app, name, value)):
            return True
    return None if is_replaced else False


def for_unprintable(app: Celery, args: Any, kwargs: Any) -> dict[str, str]:
    """Gives the options that keep Celery from raising for an integer that is too long to print."""
    values = {"argsrepr": args, "kwargsrepr": kwargs}
    return {name: _TOO_LONG for name in values if _usual(app, name, values[name]) is _TOO_LONG}


def _is_plain_repr(text: object, value: Any, items: Iterable[Any]) -> bool:
    """Whether the text is the ``repr`` of scalars. That is much quicker to make than `_usual`."""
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


class Notes:
    """Writes the answer for each task to the store, once in each process."""

    def __init__(
        self, registry: Registry, commit: Callable[[Callable[[Draft], None]], None]
    ) -> None:
        self._registry, self._commit = registry, commit
        self._hidden: set[str] = set()
        self._shown: set[str] = set()

    def is_noted_hidden(self, task: str) -> bool:
        return task in self._hidden

    def note_hidden(self, task: str) -> None:
        """If the note fails, or may yet be rolled back, the task's next message writes it again."""
        if task in self._hidden or not self._write(_note_hidden, task):
            return
        if not transactions.is_any_open():
            self._hidden.add(task)

    def note_shown(self, task: str) -> None:
        """Tries only once to write the note, since nothing is lost while arguments stay hidden."""
        if task not in self._shown:
            self._shown.add(task)
            if may_be_hidden(self._registry, task):
                self._write(_note_shown, task)

    def _write(self, rule: Callable[[str, Draft], None], task: str) -> bool:
        """Gives False if the store fails.

        It does not raise, since an override may hold a lock that needs the message to leave.
        """
        try:
            self._commit(partial(rule, task))
        except TsumugiError as error:
            logger.warning("Could not note whether %s hides its arguments: %s", task, error)
            return False
        return True


def _note_hidden(task: str, draft: Draft) -> None:
    draft.data.put(keys.hides_arguments(), HIDDEN)
    draft.data.put(keys.hides_arguments(task), HIDDEN)


def _note_shown(task: str, draft: Draft) -> None:
    """One message that hides the arguments outweighs any that show them."""
    if draft.data.read(cell := keys.hides_arguments(task)) is None:
        draft.data.put(cell, SHOWN)
