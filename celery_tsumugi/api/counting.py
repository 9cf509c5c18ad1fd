"""Reads a run's counters for its status. A row of a list leaves out those that must be zero."""

from celery_tsumugi.api.status import Counts
from celery_tsumugi.engine.children import failed
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.model.states import FINISHED, NodeState
from celery_tsumugi.model.transaction import Cell

# Most live runs have no node in these states. The likeliest comes first.
_RARE = NodeState.SKIPPED, NodeState.FAILED, NodeState.CANCELLED, NodeState.STALLED


def first_cells(run: RunRecord, is_row: bool) -> list[Cell]:
    """Those to be read together, so that they show one moment."""
    states, (both, cancelled) = _first_states(run, is_row), failed.run_counters(run.id)
    cells = [both, *(keys.count(run.id, state) for state in states)]
    if not is_row:
        return [*cells, cancelled]
    return cells if run.finished else [*cells, keys.run(run.id, "total")]


def _first_states(run: RunRecord, is_row: bool) -> list[NodeState]:
    if run.finished:
        return [state for state in NodeState if state in FINISHED]
    return [state for state in NodeState if not (is_row and state in _RARE)]


def nodes(draft: Draft, run: RunRecord, is_row: bool) -> Counts:
    counts = {s: _value(draft, keys.count(run.id, s)) for s in _first_states(run, is_row)}
    if is_row and not run.finished:
        left = _value(draft, keys.run(run.id, "total")) - sum(counts.values())
        for state in _RARE:
            if left > 0:
                # A node that has ended since the first read is counted already.
                counts[state] = min(left, _value(draft, keys.count(run.id, state)))
                left -= counts[state]
    return Counts((state, counts[state]) for state in NodeState if counts.get(state))


def broken_children(draft: Draft, run: RunRecord) -> failed.Counts:
    both, cancelled = failed.run_counters(run.id)
    return failed.Counts.split(count := _value(draft, both), count and _value(draft, cancelled))


def _value(draft: Draft, cell: Cell) -> int:
    return draft.counters.value(cell, exact=False)
