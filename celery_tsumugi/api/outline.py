"""Reads a run as the graph of its tasks, for `Run.outline`. It reads a bounded amount.

First `_Reader` reads the tree of nodes level by level, so that a large part leaves room for the
others. Then `_Joiner` drops the chains and groups, and keeps only the edges that they stand for.
"""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from celery_tsumugi.api import readers
from celery_tsumugi.api.status import Box, BoxRole, NodeStatus, counts_of_children
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys, node_ids
from celery_tsumugi.model.canvas import ERRBACKS
from celery_tsumugi.model.jobs import Job
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import CONTAINERS, AnyTrigger, Kind
from celery_tsumugi.model.states import FAILED, NodeState
from celery_tsumugi.model.transaction import Range, Size

# Over the whole outline, below the declared nodes.
_NODES = 200
_LEVELS = 16
# A wider group is one box. A longer chain shows its ends, and the steps where it stands.
_MEMBERS = 8
_STEPS = 12
_ENDS = 2
# Of a task's children, these many at each end and these many failed ones are searched for canvases.
_CHILDREN = 10
_FAILED = 3
_ROLES: dict[str, BoxRole] = {
    "replacement": "replacement",
    "added": "added",
    "link": "link",
    "errbacks": "errback",
}


@dataclass
class _Part:
    record: NodeRecord
    status: NodeStatus
    # What a chain or a group holds, until it opens and its parts get records.
    plan: Any = None
    is_planned: bool = False
    # Those of its children that were read, in their order.
    parts: list["_Part"] = field(default_factory=list)
    # Of a group: the task of its first member, and how many `add_to_chord` has added.
    task: str | None = None
    added: int = 0

    @property
    def size(self) -> int:
        return int(self.plan["count"]) if self.plan else self.record.children


def boxes(
    draft: Draft, registry: Registry, run: RunRecord, top: str | None, after: str | None
) -> list[Box]:
    reader, joiner = _Reader(draft, registry, run, after), _Joiner()
    tops = reader.read([top] if top else list(run.shape.by_id))
    ends: dict[str, list[str]] = {}
    declared = registry.described(run.shape).by_id
    for part in tops:
        shape = None if top else declared[part.record.id]
        sources = [end for source in (shape.after if shape else ()) for end in ends[source]]
        way = _Way(sources)
        if shape:
            reads = tuple(end for source in shape.reads for end in ends[source])
            way = _Way(sources, None, shape.trigger, reads, shape.has_condition)
        ends[part.record.id] = joiner.add(part, way)
    return joiner.boxes


class _Reader:
    def __init__(self, draft: Draft, registry: Registry, run: RunRecord, after: str | None) -> None:
        self._draft, self._run, self._after = draft, run, after or ""
        self._status = partial(readers.node_status, draft, registry, "none")

    def read(self, ids: Sequence[str]) -> list[_Part]:
        level = tops = self._stored(ids)
        room = _NODES
        for _ in range(_LEVELS):
            # What is known to be a canvas comes before the search for more.
            level = sorted(level, key=lambda part: part.record.kind not in CONTAINERS)
            opened = []
            for part in level:
                if 0 < (cost := self._cost(part)) <= room:
                    room -= cost
                    opened.append(part)
            for part, parts in zip(opened, each(opened, self._below), strict=True):
                part.parts = parts
            level = [child for part in opened for child in part.parts]
        return tops

    def _cost(self, part: _Part) -> int:
        """How many of its children would be read."""
        record = part.record
        if record.kind in CONTAINERS:
            return len(self._places(part))
        if record.kind is Kind.FAN_OUT:
            has_canvases = record.declared and record.declared.child_kind is Kind.CHAIN
            few = record.children <= _MEMBERS
            return (record.children if few else _FAILED) if has_canvases else 0
        return min(record.children, 2 * _CHILDREN + _FAILED)

    def _places(self, part: _Part) -> Sequence[int]:
        size, is_group = part.size, part.record.kind is Kind.GROUP
        if (part.plan and "jobs" not in part.plan) or (is_group and size > _MEMBERS):
            return ()
        if size <= _STEPS:
            return range(size)
        first = min(counts_of_children(part.status).get("completed", 0) - 2, size - _STEPS + _ENDS)
        index = self._after.rpartition(":")[2]
        if self._after == part.record.child_id(index) and index.isdecimal() and len(index) < 10:
            first = int(index) + 1
        middle = range(max(first, 0), min(max(first, 0) + _STEPS - 2 * _ENDS, size))
        return sorted({*range(_ENDS), *middle, *range(size - _ENDS, size)})

    def _below(self, part: _Part) -> list[_Part]:
        record, data = part.record, self._draft.data
        if part.plan:
            return [self._planned(part, index) for index in self._places(part)]
        if record.kind in CONTAINERS:
            return self._stored([record.child_id(index) for index in self._places(part)])
        pages = [Range(keys.failed_children(self._run.id, record.id), _FAILED)]
        if record.kind is Kind.TASK or record.children <= _MEMBERS:
            children = keys.children(self._run.id, record.id)
            pages += [Range(children, _CHILDREN), Range(children, _CHILDREN, descending=True)]
        data.need(pages)
        places = dict(member for page in pages for member in data.peek(page))
        return self._stored(sorted(places, key=places.__getitem__))

    def _stored(self, ids: Sequence[str]) -> list[_Part]:
        """A resume may have dropped some meanwhile."""
        draft = self._draft
        draft.data.need(keys.node(self._run.id, node_id) for node_id in ids)
        records = filter(None, (draft.records.peek(self._run, node_id) for node_id in ids))
        return each(records, self._part)

    def _part(self, record: NodeRecord) -> _Part:
        part, run, data = _Part(record, self._status(record)), self._run, self._draft.data
        if record.kind in CONTAINERS and not (record.children or record.finished):
            part.plan = json.loads(data.peek(keys.payload(run.id, record.id)) or "null")
            part.task = _first_task(part.plan)
        elif record.kind is Kind.GROUP and record.children:
            added, first = Size(keys.added_members(run.id, record.id)), record.child_id(0)
            firsts = first, node_ids.child(first, 0)
            data.need((added, *(keys.node(run.id, each) for each in firsts)))
            member, step = (self._draft.records.peek(run, each) for each in firsts)
            part.task = next((node.task for node in (member, step) if node and node.task), None)
            part.added = data.peek(added)
        return part

    def _planned(self, parent: _Part, index: int) -> _Part:
        job = Job.parse(parent.plan["jobs"][index])
        record = NodeRecord(
            index=index, own_task=job.task, own_kind=job.kind, role=job.role, options=job.options
        ).place_as_child(parent.record, index)
        status = self._status(record)
        return _Part(record, status, job.parts, is_planned=True, task=_first_task(job.parts))


def _first_task(plan: Any) -> str | None:
    if not (plan and plan.get("jobs")):
        return None
    job = Job.parse(plan["jobs"][0])
    return job.task or _first_task(job.parts)


class _Way(NamedTuple):
    """The edges that lead into a part."""

    after: Sequence[str]
    role: BoxRole | None = None
    trigger: AnyTrigger = "success"
    reads: tuple[str, ...] = ()
    has_condition: bool = False


class _Joiner:
    """Each method adds the boxes of a part, and gives those that the next step follows."""

    def __init__(self) -> None:
        self.boxes: list[Box] = []

    def add(self, part: _Part, way: _Way) -> list[str]:
        if part.record.kind not in CONTAINERS:
            return self._task(part, way)
        if not part.parts:
            return self._folded(part, way)
        if part.record.kind is Kind.CHAIN:
            return self._chain(part, way)
        return [end for member in part.parts for end in self.add(member, way)]

    def _chain(self, chain: _Part, way: _Way) -> list[str]:
        first = 0
        for step in chain.parts:
            if between := range(first, step.record.index):
                way = _Way(self._steps(chain, between, step, way))
            way = _Way(self.add(step, way), "replacement" if _gives_way(step) else None)
            first = step.record.index + 1
        return list(way.after)

    def _task(self, part: _Part, way: _Way) -> list[str]:
        ends = own = self._box(part, way, counts=_own_children(part))
        added: list[str] = []
        for child in filter(_has_canvas, part.parts):
            role = _role(part, child)
            last = self.add(child, _Way(own, role))
            ends = last if role == "replacement" else ends
            added += last if role == "added" else ()
        return ends + added

    def _folded(self, part: _Part, way: _Way) -> list[str]:
        counts = counts_of_children(part.status)
        if part.plan and part.size:
            counts = {"unfinished": part.size}
        state = _state_of(counts, part.status.state)
        return self._box(part, way, counts=counts, state=state, task=part.task, added=part.added)

    def _steps(self, chain: _Part, places: range, following: _Part, way: _Way) -> list[str]:
        """Steps end in their order, so the chain's own counts tell how these stand."""
        status = chain.status
        done = counts_of_children(status).get("completed", 0)
        ended = status.children - status.open_children
        cut_short = "cancelled" if following.status.state is NodeState.CANCELLED else "skipped"
        spans = {
            "completed": (0, done),
            cut_short: (done, ended),
            "unfinished": (ended, chain.size),
        }
        sizes = {
            word: min(stop, places.stop) - max(start, places.start)
            for word, (start, stop) in spans.items()
        }
        counts = {word: size for word, size in sizes.items() if size > 0}
        state = _state_of(counts, status.state)
        if state is NodeState.WAITING and ended not in places:
            state = NodeState.PENDING
        return self._box(
            chain,
            way,
            id=chain.record.child_id(f"{places[0]}..{places[-1]}"),
            counts=counts,
            state=state,
            page_after=chain.record.child_id(places[0] - 1),
        )

    def _box(self, part: _Part, way: _Way, **fields: Any) -> list[str]:
        node, after = part.status, tuple(dict.fromkeys(way.after))
        box = Box(node.id, node, node.state, node.task, after, way.role, way.trigger)
        box = replace(box, reads=way.reads, has_condition=way.has_condition)
        self.boxes.append(box := replace(box, is_planned=part.is_planned, **fields))
        return [box.id]


def _state_of(counts: Iterable[str], own: NodeState) -> NodeState:
    """A group whose members were all passed over has completed, but they have not."""
    states = {"completed": NodeState.COMPLETED, "skipped": NodeState.SKIPPED}
    words = list(counts)
    return states.get(words[0], own) if len(words) == 1 else own


def _key_role(part: _Part) -> BoxRole | None:
    """Only our own keys have a dot."""
    word, dot, _ = part.record.id.rpartition(":")[2].partition(".")
    return _ROLES.get(word) if dot else None


def _role(parent: _Part, child: _Part) -> BoxRole:
    """Errbacks that are sent as tasks have the key of a link."""
    if (role := _key_role(child)) != "link":
        return role or "child"
    task, link = parent.record, child.record
    is_last = child is [each for each in parent.parts if _key_role(each) == "link"][-1]
    # After a resume, a task that has succeeded still has the errbacks of its failure.
    is_older = (link.created_at or 0) < (task.attempt_at or 0)
    of_success = task.work_done and is_last and not is_older and task.task != ERRBACKS
    return "link" if of_success else "errback"


def _gives_way(step: _Part) -> bool:
    """The replacement of a chain's last step is further steps of that chain."""
    has_own = any(_key_role(child) == "replacement" for child in step.parts)
    return step.record.is_replaced and not has_own and bool(step.parts or not step.size)


def _has_canvas(part: _Part) -> bool:
    is_own = part.record.kind in CONTAINERS or _key_role(part) is not None
    return is_own or any(map(_has_canvas, part.parts))


def _own_children(part: _Part) -> dict[str, int]:
    """Counts a node's children without its links, its replacement and what it has added."""
    if part.record.role and not part.parts:
        # A failed link would pass for a child that has completed.
        return {"not shown": part.size} if part.size else {}
    counts = Counter(counts_of_children(part.status))
    for child in filter(_key_role, part.parts):
        node = child.record
        word = "failed" if node.state in FAILED else "completed" if node.finished else "unfinished"
        word = "cancelled" if node.state is NodeState.CANCELLED else word
        counts["completed" if node.is_detached else word] -= 1
    return dict(+counts)
