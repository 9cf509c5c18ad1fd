"""Reads the results of nodes and runs, for callbacks and for status calls.

A fan-out's and a subflow's results are never copied. They are looked up among the children.
"""

import sys
from collections.abc import Sequence
from typing import Any

from celery_tsumugi.codec.fan_outs import FanOut, LeftOut, Uncollected
from celery_tsumugi.codec.values import Stored
from celery_tsumugi.engine.canvas import values
from celery_tsumugi.engine.children import failed
from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.canvas import MARKS, Serialized
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.model.transaction import PAGE, Range

# Of a group's list, for a reader who does not ask for all.
ITEMS_SHOWN = 100


def results_of(draft: Draft, nodes: Sequence[NodeRecord], collect: bool = True) -> list[Any]:
    """Gives None for each node that did not complete."""
    return each(
        nodes, lambda n: result_of(draft, n, collect) if n.state is NodeState.COMPLETED else None
    )


def result_of(draft: Draft, node: NodeRecord, collect: bool = True) -> Any:
    if node.kind is Kind.FAN_OUT:
        return _summary(draft, node, collect)
    if node.child_run:
        child = (
            draft.records.run(node.child_run) if node.declared else _look_up(draft, node.child_run)
        )
        return run_result(draft, child, collect) if child else None
    text = draft.data.peek(keys.result(node.run.id, node.id))
    if text and text.startswith(MARKS):
        most = sys.maxsize if collect else ITEMS_SHOWN
        return Serialized(values.tree(draft, node.run.id, node.id, most))
    return Stored(text)


def task_id_of(draft: Draft, node: NodeRecord) -> str:
    may_differ = node.attempts and not node.role
    chosen = draft.data.peek(keys.task_id(node.run.id, node.id)) if may_differ else None
    return chosen or node.task_id


def run_result(draft: Draft, run: RunRecord, collect: bool = True) -> Any:
    if run.shape.result is None:
        return None
    return results_of(draft, _finished(draft, run, [run.shape.result]), collect)[0]


def children_page(draft: Draft, node: NodeRecord, first: int) -> list[NodeRecord]:
    """Gives a page of a finished node's children."""
    page = draft.data.peek(_page(node, first))
    return _finished(draft, node.run, [child_id for child_id, _ in page])


def _page(node: NodeRecord, first: int) -> Range:
    return Range(keys.children(node.run.id, node.id), PAGE, after=first - 1)


def _summary(draft: Draft, node: NodeRecord, collect: bool) -> FanOut[Any]:
    if not (node.declared and node.declared.collect):
        return Uncollected(*_counts(draft, node))
    return collected(draft, node) if collect else LeftOut(*_counts(draft, node))


def _counts(draft: Draft, node: NodeRecord) -> tuple[int, int, int, int]:
    """Of all its children, and of those that succeeded, failed and were cancelled."""
    succeeded = node.children - node.failed_children - node.skipped_children
    return node.children, succeeded, *failed.split(draft, node, node.failed_children)


def collected(draft: Draft, node: NodeRecord) -> FanOut[Any]:
    total, succeeded, failures, cancelled = _counts(draft, node)
    pages = [_page(node, first) for first in range(0, node.children, PAGE)]
    draft.data.need(pages)
    child_ids = [child_id for page in pages for child_id, _ in draft.data.peek(page)]
    draft.data.need(
        cell
        for child_id in child_ids
        for cell in (keys.node(node.run.id, child_id), keys.result(node.run.id, child_id))
    )
    children = _finished(draft, node.run, child_ids)
    results, errors = {}, {}
    for child, result in zip(children, results_of(draft, children), strict=True):
        key = child.id.rpartition(":")[2]
        if child.state is NodeState.COMPLETED:
            results[key] = result
        elif child.state not in (NodeState.SKIPPED, NodeState.CANCELLED):
            errors[key] = child.error.text if child.error else child.state.value
    return FanOut(total, succeeded, failures, results, errors, cancelled)


def _finished(draft: Draft, run: RunRecord, node_ids: Sequence[str]) -> list[NodeRecord]:
    """Nodes that are known to have finished need no guard, unless the slice lags behind."""
    draft.data.need(keys.node(run.id, node_id) for node_id in node_ids)
    seen = [draft.records.peek(run, node_id) for node_id in node_ids]
    return [
        node if node and node.finished else draft.records.node(run, node_id)
        for node_id, node in zip(node_ids, seen, strict=True)
    ]


def _look_up(draft: Draft, run_id: str) -> RunRecord | None:
    text = draft.data.peek(keys.run(run_id))
    run = draft.records.parse_run(run_id, text) if text else None
    return run if run and run.finished else draft.records.run(run_id)
