"""Puts the plan of a resume into words, for `Run.preview_resume`.

The plan has only declared nodes, since each deals with its own children when it runs. A canvas or
a task that has returned runs nothing itself, so we read a bounded part of what lies below those.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from celery_tsumugi.api.status import PlannedNode
from celery_tsumugi.engine.children import failed
from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import marks
from celery_tsumugi.engine.runs.resume import Work
from celery_tsumugi.model import keys
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import CONTAINERS, Kind
from celery_tsumugi.model.states import FAILED
from celery_tsumugi.model.transaction import Range

# The children read of one node, and of all together.
_CHILDREN, _NODES = 10, 200
_LEVELS = 16

_DESCRIPTIONS: dict[Work, str] = {
    "complete": "is marked as completed, and does not run",
    "retry": "runs again",
    "retry children": "runs {children} again, and keeps the others",
    "retry as is": "runs {children} again with their old arguments, not the new input",
    "redo": "runs again from nothing",
    "redo children": "runs {children} again from nothing, and keeps the others",
    "decide": "runs if its trigger and its condition allow",
    "if needed": "runs again only after a new failure",
}
_UNREACHED = "runs if the steps before it succeed"


@dataclass
class _Part:
    id: str
    node: NodeRecord
    work: Work
    # How many of its children run, if that is known, and those of them that were read.
    count: int | None = None
    parts: list["_Part"] = field(default_factory=list)
    # It is a workflow that has stored some.
    has_steps: bool = False

    @property
    def runs_others(self) -> bool:
        """The tasks that run have other names than its own."""
        node = self.node
        has_canvases = node.declared and node.declared.child_kind is Kind.CHAIN
        if not node.children or (node.kind is Kind.FAN_OUT and not has_canvases):
            return False
        return _goes_to_children(self.work) or (self.work == "redo" and node.kind in CONTAINERS)


def describe(work: Work, children: int | None) -> str:
    """``children`` is how many run again, if that is known."""
    if children == 0:
        return "runs no child again, and goes on with the results that they have"
    some = "its failed children" if children is None else f"{children:,} of its children"
    return _DESCRIPTIONS[work].format(children=some)


def _words(part: _Part, is_top: bool) -> str:
    """A canvas has steps and members, where other nodes have children."""
    node, work, count = part.node, part.work, part.count
    if not is_top and (work == "decide" or (node.upstream_failed and work != "redo")):
        return _UNREACHED
    if work == "retry" and node.kind is Kind.SUBFLOW:
        return "runs again, and keeps what has finished"
    if work == "retry" and part.has_steps:
        return "runs again, and keeps the steps that have finished"
    if node.kind not in CONTAINERS or not _goes_to_children(work):
        return describe(work, count)
    if count == 0:
        return "runs no task again, and goes on with the results that it has"
    if count is None:
        words = "goes on from where it has failed"
    elif node.kind is Kind.CHAIN:
        words = f"goes on from {node.child_id(node.children - count)}"
    else:
        members = "members" if node.children > 1 else "member"
        words = f"runs {count:,} of its {node.children:,} {members} again"
    return words + (" with its old arguments, not the new input" if work == "retry as is" else "")


def planned_nodes(
    draft: Draft, run: RunRecord, plan: Mapping[str, Work], marked: Mapping[str, NodeRecord]
) -> list[PlannedNode]:
    reader = _Reader(draft, list(marked.values()))
    level = tops = [
        _Part(name, marked.get(name) or draft.records.node(run, name), work)
        for name, work in plan.items()
    ]
    each(tops, reader.count)
    room = _NODES
    for _ in range(_LEVELS):
        opened = []
        for part in level:
            if part.runs_others and (cost := min(part.node.children, _CHILDREN)) <= room:
                room -= cost
                opened.append(part)
        for part, parts in zip(opened, each(opened, reader.below), strict=True):
            part.parts = parts
        level = [child for part in opened for child in part.parts]
        each(level, reader.count)
    return [node for part in tops for node in _listed(part, is_top=True)]


def _goes_to_children(work: Work) -> bool:
    return "{children}" in _DESCRIPTIONS[work]


def _listed(part: _Part, *, is_top: bool = False) -> Iterator[PlannedNode]:
    """Below the top, a node that runs only others is listed if some of those are not.

    So is a failed group, to say how many of its members run.
    """
    node, parts = part.node, [child for child in part.parts if child.count != 0]
    is_cut = part.runs_others and len(parts) < (part.count or 0)
    is_counted = node.has_failed_members and _goes_to_children(part.work)
    if is_top or is_cut or is_counted or not part.runs_others:
        words = _words(part, is_top) + ("; not all are listed" if is_cut else "")
        yield PlannedNode(part.id, part.work, words, node.task or None)
    for child in parts:
        yield from _listed(child)


class _Reader:
    def __init__(self, draft: Draft, marked: list[NodeRecord]) -> None:
        self._draft, self._marked = draft, marked

    def count(self, part: _Part) -> None:
        node = part.node
        if part.work == "retry" and node.kind is Kind.TASK:
            first_step = keys.step(node.run.id, node.id, node.step_generation, 0)
            part.has_steps = self._draft.data.peek(first_step) is not None
        if part.runs_others and (part.work == "redo" or node.upstream_failed):
            part.count = node.children
        elif _goes_to_children(part.work):
            part.count = marks.left_to_run(self._draft, self._marked, node)
            if node.kind is Kind.CHAIN and part.count is not None:
                # The steps that it has not reached are not among the failed ones.
                later = node.children - self._first_failed(node)
                part.count += later - sum(failed.counts(self._draft, node.run.id, node.id))

    def below(self, part: _Part) -> list[_Part]:
        node, run = part.node, part.node.run
        page = Range(keys.failed_children(run.id, node.id), _CHILDREN)
        if part.work == "redo" or node.upstream_failed:
            page = Range(keys.children(run.id, node.id), _CHILDREN)
        elif node.kind is Kind.CHAIN:
            page = Range(keys.children(run.id, node.id), _CHILDREN, self._first_failed(node) - 1)
        children = self._draft.records.nodes(run, dict(self._draft.data.peek(page)))
        marked = {each.ref for each in self._marked}
        return [
            _Part(child.id, child, work)
            for child in children
            if child.ref not in marked and (work := _work_of(child, part.work))
        ]

    def _first_failed(self, chain: NodeRecord) -> int:
        page = self._draft.data.peek(Range(keys.failed_children(chain.run.id, chain.id), 1))
        return int(page[0][1]) if page else 0


def _work_of(child: NodeRecord, of_parent: Work) -> Work | None:
    if of_parent in ("redo", "redo children"):
        return "redo"
    if not child.is_broken:
        return None
    if child.work_done:
        return "retry children"
    return "retry" if child.state in FAILED else "decide"
