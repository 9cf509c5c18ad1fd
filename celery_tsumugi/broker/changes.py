"""Finds what an override or a signal's handler has done to a node's arguments, and repeats it.

Only the difference travels in the message. The rest comes from the store, with its types.
"""

import sys
from collections.abc import Mapping
from typing import Any

from celery import Task

from celery_tsumugi import compat
from celery_tsumugi.codec.values import encode
from celery_tsumugi.errors import UnstorableValueError

Arguments = tuple[list[Any], dict[str, Any]]

# Arguments before the stored ones, arguments after them, and more named ones.
ADDED = "added"
# All arguments, each as ``{"stored": position or name}`` or as ``{"sent": value}``.
CHANGED = "changed"


def as_sent(task: Task | None, arguments: Arguments) -> Arguments:
    """Gives the arguments as Celery's own ``apply_async`` would send them."""
    args, kwargs = compat.dumped_arguments(task, *arguments)
    return list(args), dict(kwargs)


def text_of(value: object) -> str:
    """Gives a text to compare, since ``==`` takes 1 for True, and some objects have none."""
    try:
        return encode(value, sys.maxsize, "an argument")
    except UnstorableValueError:
        return f"#{id(value)}"


def between(given: Arguments, sent: Arguments) -> dict[str, Any]:
    (args, kwargs), count = sent, len(given[0])
    old, new = list(map(text_of, given[0])), list(map(text_of, args))
    old_named = {name: text_of(value) for name, value in given[1].items()}
    new_named = {name: text_of(value) for name, value in kwargs.items()}
    start = next((n for n in range(len(args) - count + 1) if new[n : n + count] == old), None)
    if start is not None and old_named.items() <= new_named.items():
        named = {name: value for name, value in kwargs.items() if name not in old_named}
        added = args[:start], args[start + count :], named
        return {ADDED: added} if any(added) else {}
    places = {text: place for place, text in (*enumerate(old), *old_named.items())}

    def source(text: str, value: object) -> dict[str, Any]:
        return {"stored": places[text]} if text in places else {"sent": value}

    named = {name: source(new_named[name], value) for name, value in kwargs.items()}
    return {CHANGED: (list(map(source, new, args)), named)}


def apply(changes: Mapping[str, Any], args: list[Any], kwargs: dict[str, Any]) -> Arguments:
    def value(source: Mapping[str, Any]) -> Any:
        if "sent" in source:
            return source["sent"]
        place = source["stored"]
        return args[place] if isinstance(place, int) else kwargs[place]

    if CHANGED in changes:
        sources, named = changes[CHANGED]
        return list(map(value, sources)), {name: value(source) for name, source in named.items()}
    before, after, named = changes.get(ADDED, ((), (), {}))
    return [*before, *args, *after], kwargs | named
