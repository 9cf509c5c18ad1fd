"""The text and colours of a node's box, in all formats. A state is always written out too."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from celery_tsumugi.api.status import Box, NodeStatus, counts_of_children
from celery_tsumugi.model.shape import CONTAINERS, Kind, NodeShape
from celery_tsumugi.plain import plain_text, title_of, tone_of, worded_counts

# By tone: the line and the fill.
COLOURS = {
    "declared": ("#417690", "#f1f7fa"),
    "pending": ("#667085", "#ffffff"),
    "scheduled": ("#0e7490", "#e9f8fb"),
    "queued": ("#0e7490", "#e9f8fb"),
    "running": ("#1d4ed8", "#e4edff"),
    "waiting": ("#7e22ce", "#f5ecfe"),
    "completed": ("#15713a", "#e7f6ec"),
    "partial": ("#9a5800", "#fff4dc"),
    "failed": ("#c01c1c", "#fde8e8"),
    "stalled": ("#b93d0b", "#ffece0"),
    "cancelled": ("#57534e", "#e9e7e5"),
    "skipped": ("#667085", "#f3f4f6"),
}
_KINDS = {
    Kind.TASK: "",
    Kind.FAN_OUT: "each: ",
    Kind.SUBFLOW: "flow: ",
    Kind.EVENT: "event",
    Kind.CHAIN: "canvas",
}

# A flow's declared nodes, or a run's outline.
Nodes = Sequence[NodeShape] | Sequence[Box]


class Label(NamedTuple):
    id: str
    kind: Kind
    after: tuple[str, ...]
    # What the edges into it mean, unless they lead to the next step: a trigger, or a box's role.
    edge: str
    has_role: bool
    # What it runs, and when.
    what: str
    # Empty without a status.
    state: str = ""
    tone: str = "declared"
    # Those of `after` whose edges carry data.
    reads: tuple[str, ...] = ()

    @property
    def lines(self) -> list[str]:
        return list(filter(None, (self.id, self.what, self.state)))

    @property
    def is_stack(self) -> bool:
        """It stands for many nodes."""
        return self.kind is Kind.FAN_OUT or self.kind in CONTAINERS


def labels(nodes: Nodes, statuses: Iterable[NodeStatus]) -> list[Label]:
    by_id = {status.id: status for status in statuses}
    return [_of_box(n) if isinstance(n, Box) else _of_shape(n, by_id.get(n.id)) for n in nodes]


def _of_shape(node: NodeShape, status: NodeStatus | None) -> Label:
    edge = "" if node.trigger == "success" else node.trigger
    what = _conditions(edge, node.has_condition) + _what(node.kind, node.task)
    if status is None:
        return Label(node.id, node.kind, node.after, edge, False, what, reads=node.reads)
    box = Box(node.id, status, status.state, node.task, node.after, None, node.trigger)
    return _of_box(replace(box, counts=counts_of_children(status), reads=node.reads))._replace(
        what=what
    )


def _of_box(box: Box) -> Label:
    node, edge = box.node, "" if box.trigger == "success" else box.trigger
    title = title_of(box) if node.kind in CONTAINERS or box.role else _what(node.kind, box.task)
    what = _conditions(edge, box.has_condition) + title
    notes = worded_counts(box) or [f"{node.attempts} attempts"] * (node.attempts > 1)
    state = " · ".join((box.state, *notes))
    edges = box.after, box.role or edge, box.role is not None
    return Label(box.id, node.kind, *edges, what, state, tone_of(box), box.reads)


def _conditions(trigger: str, has_condition: bool) -> str:
    words = ", ".join(filter(None, (trigger, "when" * has_condition)))
    return words and f"[{words}] "


def _what(kind: Kind, task: str | None) -> str:
    # Only a fan-out over a signature has no task.
    name = plain_text(task or "").rpartition(".")[2] or "canvas" * (kind is Kind.FAN_OUT)
    return _KINDS[kind] + name
