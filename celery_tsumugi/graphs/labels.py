"""The text and colours of a node's box, in all formats. A state is always written out too."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from celery_tsumugi.api.status import NodeStatus
from celery_tsumugi.model.shape import Kind, NodeShape
from celery_tsumugi.plain import plain_text, tone_of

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
_KINDS = {Kind.TASK: "", Kind.FAN_OUT: "each: ", Kind.SUBFLOW: "flow: ", Kind.EVENT: "event"}


class Label(NamedTuple):
    id: str
    # What it runs, and when.
    what: str
    # Empty without a status.
    state: str
    tone: str

    @property
    def lines(self) -> list[str]:
        return list(filter(None, (self.id, self.what, self.state)))


def labels(nodes: Sequence[NodeShape], statuses: Iterable[NodeStatus]) -> Mapping[str, Label]:
    by_id = {status.id: status for status in statuses}
    return {node.id: _label(node, by_id.get(node.id)) for node in nodes}


def _label(node: NodeShape, status: NodeStatus | None) -> Label:
    what = _KINDS[node.kind] + plain_text(node.task or "").rpartition(".")[2]
    if node.trigger != "success":
        what = f"[{node.trigger}] {what}"
    if status is None:
        return Label(node.id, what, "", "declared")
    return Label(node.id, what, " · ".join((status.state, *_counts(status))), tone_of(status))


def _counts(status: NodeStatus) -> Iterator[str]:
    if status.children:
        done = status.children - status.open_children - status.failed_children
        yield f"{done:,}/{status.children:,}"
    if status.failed_children:
        yield f"{status.failed_children:,} failed"
    if status.attempts > 1 and not status.children:
        yield f"{status.attempts} attempts"
