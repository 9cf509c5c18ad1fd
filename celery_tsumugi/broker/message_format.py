"""Writes and reads the envelope, which is the body of a node's message.

The message goes under the task's own name, and its one argument is called ``self``. Celery's
``Task.__call__(self, ...)`` cannot take that, so a worker without `Tsumugi` never reaches the
body, whatever the task's signature. The real arguments come from the store, with the claim.

An override or a signal's handler may change the arguments. Only those *changes* travel in the
message, so that the rest keep their types.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from celery import Task

from celery_tsumugi import compat
from celery_tsumugi.codec.values import dumps, encode
from celery_tsumugi.errors import UnstorableValueError
from celery_tsumugi.model.messages import Entry

ARGUMENT = "self"
ADVANCE = "tsumugi.advance"
# Marks the request of a node whose process has ended, once it has the real arguments.
LOST_NODE = "tsumugi_lost_node"
# Begins the `origin` that an override is given. That is taken off when the message becomes a
# node's, so if it reaches a worker, the override has sent the message some other way.
_STRAY = "tsumugi node "

_KEY = "needs Tsumugi(app) on this worker"
# Marks a message that no `apply_async` override has seen. Those of version 0.1.0 lack it.
_UNASKED = "unasked"
# A worker of version 0.1.0 would miss a change of arguments, so it is shown a stale dispatch id.
_CHANGED_PREFIX = "changed:"
# The types that JSON and ``repr`` leave as they are.
SCALARS = frozenset({str, int, float, bool, type(None)})
Arguments = tuple[list[Any], dict[str, Any]]

# Arguments before the stored ones, arguments after them, and more named ones.
ADDED = "added"
# All arguments, each as ``{"stored": position or name}`` or as ``{"sent": value}``.
CHANGED = "changed"


def envelope(
    entries: Sequence[Entry], made: Mapping[str, Any] | None = None, *, asked: bool = False
) -> dict[str, Any]:
    """All entries are of one run. ``made`` holds the changes to their arguments."""
    prefix = _CHANGED_PREFIX if made and CHANGED in made else ""
    nodes = [(entry.node_id, prefix + entry.dispatch_id, entry.node_record) for entry in entries]
    content: dict[str, Any] = {ADDED: ((), (), {})} if asked else {_UNASKED: True}
    content[_KEY] = [entries[0].run_id, entries[0].run_record, nodes]
    return {ARGUMENT: {**content, **made} if made else content}


def is_unasked(message: Mapping[str, Any]) -> bool:
    return _UNASKED in message[ARGUMENT]


def has_additions(message: Mapping[str, Any]) -> bool:
    """Whether an override or a handler has seen the message, which then serves one node alone."""
    return ADDED in message[ARGUMENT] or CHANGED in message[ARGUMENT]


def with_additions(
    message: Mapping[str, Any], args: list[Any], kwargs: dict[str, Any]
) -> Arguments:
    changes = message[ARGUMENT]
    is_changed = ADDED in changes or CHANGED in changes
    return apply_changes(changes, args, kwargs) if is_changed else (args, kwargs)


def is_node(kwargs: Any) -> bool:
    if not isinstance(kwargs, dict) or ARGUMENT not in kwargs:
        return False
    return isinstance(kwargs[ARGUMENT], dict) and _KEY in kwargs[ARGUMENT]


def origin(task: str, entry: Entry) -> str:
    return _STRAY + dumps([task, entry.run_id, entry.node_id, entry.dispatch_id])


def stray_entry(task: str, request: Mapping[str, Any] | None) -> Entry | None:
    text = request and request.get("origin")
    if not isinstance(text, str) or not text.startswith(_STRAY):
        return None
    name, run_id, node_id, dispatch_id = json.loads(text.removeprefix(_STRAY))
    return Entry(run_id, node_id, dispatch_id, "", "") if name == task else None


def entries(kwargs: Mapping[str, Any]) -> list[Entry]:
    run_id, run_record, nodes = kwargs[ARGUMENT][_KEY]
    return [
        Entry(run_id, node_id, dispatch_id.removeprefix(_CHANGED_PREFIX), run_record, text)
        for node_id, dispatch_id, text in nodes
    ]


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


def changes_between(given: Arguments, sent: Arguments) -> dict[str, Any]:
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


def apply_changes(changes: Mapping[str, Any], args: list[Any], kwargs: dict[str, Any]) -> Arguments:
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
