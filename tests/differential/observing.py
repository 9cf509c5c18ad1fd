"""What one execution of a canvas left behind, with names for ids and with chance taken out."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby
from unittest import mock

from celery.exceptions import TimeoutError as ResultTimeoutError
from celery.result import ResultSet, result_from_tuple

ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
HANGS = ["hangs"]


@dataclass
class Observation:
    # ["value", value], ["raises", type, message], ["refused", type, message] or HANGS.
    outcome: list
    tree: object = None
    # By the name of the id. One name may stand for several ids, as of an errback sent twice.
    stored: dict = field(default_factory=dict)
    calls: list = field(default_factory=list)
    # The places of the groups in the tree whose id is the `request.group` of some call.
    true_groups: set = field(default_factory=set)
    # What the tracer has raised outside a body. No result need show it.
    crashes: list = field(default_factory=list)


def text(value):
    return json.dumps(value, sort_keys=True, default=repr)


def in_order(value, adders):
    """Sorts what `add_to_chord` put in a list, with the adder's own result."""
    if isinstance(value, dict):
        return {key: in_order(item, adders) for key, item in value.items()}
    if not isinstance(value, list):
        return value

    def adder(item):
        return adders.get(next(iter(item), None)) if isinstance(item, dict) else None

    stretches = groupby((in_order(item, adders) for item in value), adder)
    return [
        item for key, items in stretches for item in (sorted(items, key=text) if key else items)
    ]


def walk(result, path="result"):
    if result is not None:
        yield path, result
        for index, member in enumerate(result.results if isinstance(result, ResultSet) else ()):
            yield from walk(member, f"{path}[{index}]")
        yield from walk(result.parent, f"{path}.parent")


def task_ids(result):
    """Nothing reads a state under a group's id, though Celery stores a failure there at times."""
    return [node.id for _, node in walk(result) if not isinstance(node, ResultSet)]


def shape(result):
    if result is None:
        return None
    found = {"id": result.id}
    if isinstance(result, ResultSet):
        # Celery may send a later step's header under another id than the one that it has given out.
        found = {"id": "a group", "results": [shape(member) for member in result.results]}
    if result.parent is not None:
        found["parent"] = shape(result.parent)
    return found


def get(c, result):
    """All is quiet by now, so a result that is not ready never will be."""
    if result is None:
        return ["value", None]
    ready = [node.ready() for _, node in walk(result) if not isinstance(node, ResultSet)]
    consumer = c.app.backend.result_consumer
    drain, get_many = consumer.drain_events, c.app.backend.get_many
    # It is counted in turns, since a busy machine may stall for any length of time.
    turns = iter(range(2000 if all(ready) else 30))

    # Celery would listen for a second before it looks at what it has, and it hands no timeout
    # down to a group within a group.
    def drain_briefly(timeout=None):
        if next(turns, None) is None:
            raise ResultTimeoutError
        drain(timeout=0.001)

    def get_many_at_once(*args, **kwargs):
        return get_many(*args, **kwargs | {"interval": 0})

    with (
        mock.patch.object(consumer, "drain_events", drain_briefly),
        mock.patch.object(c.app.backend, "get_many", get_many_at_once),
    ):
        try:
            return ["value", c.typed(result.get())]
        except ResultTimeoutError:
            return HANGS
        except Exception as error:
            return ["raises", *c.gist(type(error).__name__, str(error))]


def read_stored(c, ids, raisers):
    """Also reads the children, and theirs."""
    backend, found, todo = c.app.backend, {}, list(ids)
    while todo:
        if (task_id := todo.pop()) in found:
            continue
        meta = json.loads(backend.get(backend.get_key_for_task(task_id)) or '{"status": "PENDING"}')
        state, value = meta["status"], meta.get("result")
        if state != "SUCCESS" and value:
            value = c.gist(value["exc_type"], " ".join(map(str, value["exc_message"])))
        children = [result_from_tuple(child, c.app) for child in meta.get("children") or ()]
        if state in ("FAILURE", "REVOKED") and task_id not in raisers:
            # Celery gives it the children of whichever task came to store it.
            children = []
        found[task_id] = {"state": state, "value": value, "children": list(map(shape, children))}
        todo += [task_id for child in children for task_id in task_ids(child)]
    return found


def place(label):
    """Labels are numbered in the order of the source, so a step that a group leaks to is later."""
    return int(label[1:] or 0), label


class Names:
    """An id is named by the tasks that ran under it, or else by its place in the result tree."""

    def __init__(self, calls, result, known_ids):
        self.labels, grouped = defaultdict(set), defaultdict(set)
        for call in calls:
            self.labels[call.get("id")].add(call["label"])
            grouped[call.get("group")].add(call["label"])
        self.names = {node.id: path for path, node in reversed(list(walk(result)))}
        firsts = {key: min(found, key=place) for key, found in grouped.items()}
        self.names |= {key: f"group of {first}" for key, first in firsts.items()}
        self.names |= {key: "/".join(sorted(found)) for key, found in self.labels.items()}
        for key, name in known_ids.items():
            self.names[key] = f"{self.names.get(key, '')} ({name})"

    def __call__(self, value):
        return json.loads(ID.sub(lambda m: f"<{self.names.get(m[0], '?')}>", text(value)))


def without_races(call, names, inflows):
    """The last of a header to end sends the body, and hands down its own root."""
    if "root" not in call:
        return call
    if flow := inflows.get(call["label"]):
        choices = {"parent": flow.senders, "root": flow.roots}
    else:
        # A link or an errback has the root of the task that sent it.
        flows = (
            inflows[label] for label in names.labels.get(call["parent"], ()) if label in inflows
        )
        choices = {"root": frozenset().union(*(flow.roots for flow in flows))}
    return call | {
        key: f"one of {'+'.join(sorted(labels))}"
        for key, labels in choices.items()
        if call[key] and len(labels) > 1 and labels & names.labels.get(call[key], set())
    }


def observe(c, result, calls, known_ids, expected):
    names = Names(calls, result, known_ids)

    def plainly(value):
        return in_order(names(value), expected.adders)

    ids = task_ids(result) + [call["id"] for call in calls if "id" in call]
    stored = defaultdict(list)
    raisers = {call["id"] for call in calls if call["label"] in expected.failures}
    for task_id, entry in read_stored(c, ids, raisers).items():
        stored[names(task_id)].append(plainly(entry))
    return Observation(
        plainly(get(c, result)),
        names(shape(result)),
        {name: sorted(entries, key=text) for name, entries in stored.items()},
        sorted((plainly(without_races(call, names, expected.inflows)) for call in calls), key=text),
        {path for path, node in walk(result) if node.id in {call.get("group") for call in calls}},
    )
