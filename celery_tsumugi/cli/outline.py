"""Reads the nodes that `tree` draws. It reads a bounded number, however large the run is."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from celery_tsumugi import Kind, NodeState, NodeStatus, NotFoundError, Run, Tsumugi

_DECLARED = 200
# Children, and the nodes of subflows, over the whole run.
_DESCENDANTS = 100
# A node with more children than this shows only some failed ones.
_ALL_SHOWN = 8
_FAILED = 5
_DEPTH = 4
# Nodes whose progress and steps are read.
_DETAILED = 30


@dataclass
class Branch:
    nodes: list[tuple[NodeStatus, "Branch"]] = field(default_factory=list)
    # Siblings that were not read.
    omitted: int = 0


def outline(tsumugi: Tsumugi, run: Run[Any]) -> Branch:
    nodes = run.children(limit=_DECLARED, detail="none")
    return _Reader(tsumugi).branch(run, nodes, len(run.graph), 0)


class _Reader:
    def __init__(self, tsumugi: Tsumugi) -> None:
        self._tsumugi = tsumugi
        self._rows = _DESCENDANTS
        self._details = _DETAILED

    def branch(self, run: Run[Any], nodes: list[NodeStatus], total: int, depth: int) -> Branch:
        rows = [(self._detailed(run, node), self._below(run, node, depth + 1)) for node in nodes]
        return Branch(rows, max(total - len(nodes), 0))

    def _detailed(self, run: Run[Any], node: NodeStatus) -> NodeStatus:
        # The only node of a workflow has nothing to show but its steps.
        wanted = node.state not in (NodeState.COMPLETED, NodeState.QUEUED) or len(run.graph) == 1
        if node.kind is Kind.TASK and node.attempts and wanted and self._details:
            self._details -= 1
            # A resume may have dropped it meanwhile.
            with suppress(NotFoundError):
                return run.node(node.id, detail="own")
        return node

    def _below(self, run: Run[Any], node: NodeStatus, depth: int) -> Branch:
        if depth <= _DEPTH and self._rows > 0:
            if node.children and (node.open_children or node.failed_children):
                failed = node.children > _ALL_SHOWN
                limit = min(_FAILED if failed else _ALL_SHOWN, self._rows)
                nodes = run.children(node.id, failed=failed, limit=limit, detail="none")
                self._rows -= len(nodes)
                return self.branch(run, nodes, node.children, depth)
            if node.child_run_id and node.state is not NodeState.COMPLETED:
                with suppress(NotFoundError):
                    child = self._tsumugi.run(node.child_run_id)
                    nodes = child.children(limit=self._rows, detail="none")
                    self._rows -= len(nodes)
                    return self.branch(child, nodes, len(child.graph), depth)
        return Branch()
