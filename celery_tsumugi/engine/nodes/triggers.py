"""Says whether a node runs or is skipped, given how the nodes in its ``after`` ended."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import Trigger
from celery_tsumugi.model.states import FAILED, NodeState


class Skip(NamedTuple):
    reason: str
    upstream_failed: bool = False


def _upstream_failure(after: Sequence[NodeRecord]) -> Skip | None:
    for node in after:
        if node.state in FAILED:
            return Skip(f"{node.id!r} is {node.state}", upstream_failed=True)
        if node.upstream_failed:
            return Skip(
                f"{node.id!r} was skipped because of a failure upstream", upstream_failed=True
            )
    return None


def _success(after: Sequence[NodeRecord]) -> Skip | None:
    skipped = (Skip(f"{n.id!r} was skipped") for n in after if n.state is NodeState.SKIPPED)
    return _upstream_failure(after) or next(skipped, None)


def _failure(after: Sequence[NodeRecord]) -> Skip | None:
    return None if any(node.state in FAILED for node in after) else Skip("no dependency failed")


def _none_failed(after: Sequence[NodeRecord]) -> Skip | None:
    completed = any(node.state is NodeState.COMPLETED for node in after)
    return _upstream_failure(after) or (None if completed else Skip("no dependency completed"))


TRIGGERS: dict[Trigger, Callable[[Sequence[NodeRecord]], Skip | None]] = {
    "success": _success,
    "failure": _failure,
    "none_failed": _none_failed,
    "always": lambda after: None,
    "finally": lambda after: None,
}
