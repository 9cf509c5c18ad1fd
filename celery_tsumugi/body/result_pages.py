"""Reads the results of a fan-out's children a few at a time, since each may be megabytes."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from celery_tsumugi.engine.data import Snapshot
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import results
from celery_tsumugi.errors import InvalidStateError
from celery_tsumugi.model import keys
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.model.transaction import PAGE, Read, Transaction
from celery_tsumugi.scheduler.core import Scheduler
from celery_tsumugi.scheduler.retries import endless_retries
from celery_tsumugi.scheduler.session import Session
from celery_tsumugi.store import OUTAGES

# A subflow's result is found through its run, so the store cannot cut such a read by size.
_SUBFLOWS_AT_ONCE = 8


def read_results(scheduler: Scheduler, run_id: str, fan_out_id: str) -> Iterator[tuple[str, Any]]:
    """Yields the key and the stored result of each completed child, and waits through outages."""

    def fan_out(draft: Draft) -> NodeRecord:
        node = draft.records.locate(run_id, fan_out_id)
        if node is None or not node.finished:
            raise InvalidStateError(
                f"the fan-out {fan_out_id!r} has not finished; list it in `after`"
            )
        return node

    def page(first: int, draft: Draft) -> tuple[int, list[NodeRecord]]:
        node = fan_out(draft)
        children = results.children_page(draft, node, first)
        return node.children, [child for child in children if child.state is NodeState.COMPLETED]

    def results_of(children: Sequence[NodeRecord], draft: Draft) -> list[Any]:
        # Had it been redone or deleted meanwhile, its results would read as None.
        fan_out(draft)
        return results.results_of(draft, children)

    first, total = 0, 1
    while first < total:
        total, children = Session(scheduler, endless_retries).commit(partial(page, first))
        first += PAGE
        while children:
            session = Session(scheduler, endless_retries)
            if children[0].child_run:
                count = _SUBFLOWS_AT_ONCE
            else:
                session.cache.known = _read_some(
                    scheduler, [keys.result(run_id, c.id) for c in children]
                )
                count = len(session.cache.known)
            some, children = children[:count], children[count:]
            for child, value in zip(some, session.commit(partial(results_of, some)), strict=True):
                yield child.id.rpartition(":")[2], value


def _read_some(scheduler: Scheduler, reads: list[Read]) -> Snapshot:
    pauses = iter(endless_retries())
    while True:
        try:
            reply = scheduler.transact(Transaction(reads=reads, may_cut=True))
            return dict(zip(reads, reply.values, strict=False))
        except OUTAGES:
            scheduler.sleep(next(pauses))
