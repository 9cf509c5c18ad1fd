"""Writes and reads the envelope, which is the body of a node's message.

The message goes under the task's own name, and its one argument is called ``self``. Celery's
``Task.__call__(self, ...)`` cannot take that, so a worker without `Tsumugi` never reaches the
body, whatever the task's signature. The real arguments come from the store, with the claim.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from celery_tsumugi.broker import changes
from celery_tsumugi.model.messages import Entry

ARGUMENT = "self"
ADVANCE = "tsumugi.advance"
# Begins the `origin` that an override is given. That is taken off when the message becomes a
# node's, so if it reaches a worker, the override has sent the message some other way.
_STRAY = "tsumugi node "

_KEY = "needs Tsumugi(app) on this worker"
# Marks a message that no `apply_async` override has seen. Those of version 0.1.0 lack it.
_UNASKED = "unasked"
# A worker of version 0.1.0 would miss a change of arguments, so it is shown a stale dispatch id.
_CHANGED_PREFIX = "changed:"


def envelope(
    entries: Sequence[Entry], made: Mapping[str, Any] | None = None, *, asked: bool = False
) -> dict[str, Any]:
    """All entries are of one run. ``made`` holds the `changes` to their arguments."""
    prefix = _CHANGED_PREFIX if made and changes.CHANGED in made else ""
    nodes = [(entry.node_id, prefix + entry.dispatch_id, entry.node_record) for entry in entries]
    content: dict[str, Any] = {changes.ADDED: ((), (), {})} if asked else {_UNASKED: True}
    content[_KEY] = [entries[0].run_id, entries[0].run_record, nodes]
    return {ARGUMENT: {**content, **made} if made else content}


def is_unasked(message: Mapping[str, Any]) -> bool:
    return _UNASKED in message[ARGUMENT]


def has_additions(message: Mapping[str, Any]) -> bool:
    """Whether an override or a handler has seen the message, which then serves one node alone."""
    return changes.ADDED in message[ARGUMENT] or changes.CHANGED in message[ARGUMENT]


def with_additions(
    message: Mapping[str, Any], args: list[Any], kwargs: dict[str, Any]
) -> changes.Arguments:
    return changes.apply(message[ARGUMENT], args, kwargs)


def is_node(kwargs: Any) -> bool:
    if not isinstance(kwargs, dict) or ARGUMENT not in kwargs:
        return False
    return isinstance(kwargs[ARGUMENT], dict) and _KEY in kwargs[ARGUMENT]


def origin(task: str, entry: Entry) -> str:
    return _STRAY + json.dumps([task, entry.run_id, entry.node_id, entry.dispatch_id])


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
