"""A node's message.

It is a Celery message under the task's own name, whose one argument is called ``self``. Celery's
``Task.__call__(self, ...)`` cannot take that, so a worker without `Tsumugi` never reaches the
body, whatever the task's signature. The real arguments come from the store, with the claim.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from celery_tsumugi.model.jobs import Entry

ARGUMENT = "self"
ADVANCE = "tsumugi.advance"

_KEY = "needs Tsumugi(app) on this worker"


Arguments = tuple[list[Any], dict[str, Any]]


def envelope(entries: Sequence[Entry]) -> dict[str, Any]:
    """All entries are of one run."""
    nodes = [(entry.node_id, entry.ticket, entry.node_record) for entry in entries]
    return {ARGUMENT: {_KEY: [entries[0].run_id, entries[0].run_record, nodes]}}


def add_additions(message: dict[str, Any], given: Arguments, sent: Arguments) -> None:
    """An ``apply_async`` override may add arguments, which the store does not have."""
    (args, kwargs), count = sent, len(given[0])
    added = {name: value for name, value in kwargs.items() if name not in given[1]}
    if len(args) > count:
        starts = (n for n in range(len(args) - count + 1) if args[n : n + count] == given[0])
        if (start := next(starts, None)) is None:
            raise ValueError("in a run, apply_async may add arguments, but not change them")
        message[ARGUMENT]["added"] = args[:start], args[start + count :], added
    elif added:
        message[ARGUMENT]["added"] = (), (), added


def has_additions(message: Mapping[str, Any]) -> bool:
    return "added" in message[ARGUMENT]


def with_additions(
    message: Mapping[str, Any], args: list[Any], kwargs: dict[str, Any]
) -> Arguments:
    before, after, added = message[ARGUMENT].get("added", ((), (), {}))
    return [*before, *args, *after], kwargs | added


def is_node(kwargs: Any) -> bool:
    if not isinstance(kwargs, dict) or ARGUMENT not in kwargs:
        return False
    return isinstance(kwargs[ARGUMENT], dict) and _KEY in kwargs[ARGUMENT]


def entries(kwargs: Mapping[str, Any]) -> list[Entry]:
    run_id, run_record, nodes = kwargs[ARGUMENT][_KEY]
    return [Entry(run_id, node_id, ticket, run_record, text) for node_id, ticket, text in nodes]
