"""Implements ``context()``, through which a running task learns of its node and adds to its run."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from datetime import datetime
from functools import cached_property, partial
from typing import Any, Unpack

from celery_tsumugi.body.attempt import Attempt, current_scope
from celery_tsumugi.body.steps.replay import Replay
from celery_tsumugi.body.steps.step import Step
from celery_tsumugi.codec.values import encode
from celery_tsumugi.definition import binding
from celery_tsumugi.definition.runnable import refusing
from celery_tsumugi.engine.data import Snapshot
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import journal, results
from celery_tsumugi.errors import (
    InvalidInputError,
    InvalidStateError,
    NodeNotFoundError,
    NonRecoverableError,
    NotInRunError,
)
from celery_tsumugi.model import keys
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.failure import clip
from celery_tsumugi.model.names import Id, as_datetime, check_id, suggestion
from celery_tsumugi.model.options import NodeOptions
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.model.transaction import PAGE, Read, Transaction
from celery_tsumugi.scheduler.core import Scheduler
from celery_tsumugi.scheduler.retries import endless_retries
from celery_tsumugi.scheduler.session import Session
from celery_tsumugi.store import OUTAGES

logger = logging.getLogger("celery_tsumugi.node")

MAX_SPAWNS = 100_000
_CANCEL_POLL = 0.1
# A subflow's result is found through its run, so the store cannot cut such a read by size.
_SUBFLOWS_AT_ONCE = 8


class Context(ABC):
    """The running node."""

    run_id: str
    node_id: str
    # From 1. A sleep does not start a new one.
    attempt: int
    # The due time, in a run that a schedule started.
    scheduled_for: datetime | None

    @property
    @abstractmethod
    def idempotency_key(self) -> str:
        """One for each node and step; the same on every attempt and after a plain resume."""

    @property
    @abstractmethod
    def cancel_requested(self) -> bool:
        """Whether the run is being aborted, or this attempt has been given up."""

    @property
    @abstractmethod
    def replaying(self) -> bool:
        """Whether this code between two steps has run before, in an earlier pass."""

    @property
    @abstractmethod
    def step(self) -> Step: ...

    @abstractmethod
    def heartbeat(self, progress: object = None) -> None:
        """Restarts the attempt's ``timeout``, and stores the progress if one is given."""

    @abstractmethod
    def log(self, message: object) -> None:
        """Adds a line to the node's log, unless the code is `replaying`."""

    @abstractmethod
    def spawn(
        self, id: Id, task: Any, input: Args[...] | Any = None, **options: Unpack[NodeOptions]
    ) -> None:
        """Adds a child, which is created together with this attempt's success."""

    @abstractmethod
    def results(self, node_id: str) -> Iterator[tuple[str, Any]]:
        """Pages through ``(key, result)`` of a finished node's fanned-out or spawned children."""


current_context: ContextVar[Context | None] = ContextVar("tsumugi_context", default=None)


def context() -> Context:
    if (found := current_context.get()) is None:
        raise NotInRunError(
            "context() works only inside a task that runs as a node. "
            "In a test, use celery_tsumugi.testing.fake_context()."
        )
    return found


class NodeContext(Context):
    """Heartbeats and logs are dropped during an outage, rather than hold up the body."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        node = attempt.node
        self.run_id, self.node_id, self.attempt = node.run.id, node.id, node.attempts
        self.scheduled_for = as_datetime(node.run.scheduled_for)

    @property
    def idempotency_key(self) -> str:
        scope = current_scope.get()
        return self._attempt.idempotency_key(scope.name if scope else "")

    @property
    def cancel_requested(self) -> bool:
        if self._attempt.is_stale(_CANCEL_POLL):
            self._attempt.try_commit(lambda draft, node: None)
        return self._attempt.aborted or self._attempt.lost

    @property
    def replaying(self) -> bool:
        attempt = self._attempt
        return not attempt.node.is_on_first_pass and Replay.of(attempt).is_replaying

    @cached_property
    def step(self) -> Step:
        return Step(self._attempt)

    def heartbeat(self, progress: object = None) -> None:
        text = None
        if progress is not None:
            text = encode(progress, self._attempt.registry.settings.max_value_size, "the progress")
            if len(text) > journal.MAX_PROGRESS:
                raise InvalidInputError(f"progress may take at most {journal.MAX_PROGRESS} bytes")
        self._attempt.heartbeat(text)

    def log(self, message: object) -> None:
        if self.replaying:
            return
        line = clip(str(message), journal.MAX_LOG_LINE)
        logger.info("%s %s: %s", self.run_id, self.node_id, line)
        self._attempt.try_commit(partial(journal.log, message=line))

    def spawn(
        self, id: Id, task: Any, input: Args[...] | Any = None, **options: Unpack[NodeOptions]
    ) -> None:
        with refusing(InvalidInputError):
            key = check_id(id, "a spawned child's id")
        if (scope := current_scope.get()) and scope.name:
            raise NonRecoverableError(
                f"spawn({key!r}) is inside a step, so a replay would lose it; spawn after the step"
            )
        if self._attempt.outcome:
            raise InvalidStateError(
                f"spawn({key!r}) comes after the task's end; call it in its body"
            )
        spawned = self._attempt.spawned
        if key not in spawned:
            if len(spawned) == MAX_SPAWNS:
                raise NonRecoverableError(
                    f"one attempt may spawn at most {MAX_SPAWNS:,} children; use a fan-out"
                )
            spawned[key] = binding.child_job(self._attempt.registry, key, task, input, options)

    def results(self, node_id: str) -> Iterator[tuple[str, Any]]:
        shape, registry = self._attempt.node.run.shape, self._attempt.registry
        if not isinstance(node_id, str) or node_id.partition(":")[0] not in shape.by_id:
            hint = suggestion(str(node_id), shape.by_id)
            raise NodeNotFoundError(f"flow {shape.name!r} has no node {node_id!r}{hint}")
        for child, value in _read_results(self._attempt.session.scheduler, self.run_id, node_id):
            key = child.id.rpartition(":")[2]
            yield key, registry.rebuild_result(child.task, child.kind, value)


def _read_results(
    scheduler: Scheduler, run_id: str, node_id: str
) -> Iterator[tuple[NodeRecord, Any]]:
    """Reads a few results at a time, since each may be megabytes. It waits through outages."""

    def parent(draft: Draft) -> NodeRecord:
        if (node := draft.records.locate(run_id, node_id)) is None and ":" in node_id:
            raise NodeNotFoundError(f"run {run_id!r} has no node {node_id!r}")
        if node is None or not node.finished:
            raise InvalidStateError(f"the node {node_id!r} has not finished; list it in `after`")
        return node

    def page(first: int, draft: Draft) -> tuple[int, list[NodeRecord]]:
        node = parent(draft)
        children = results.children_page(draft, node, first)
        return node.children, [child for child in children if _has_own_result(child)]

    def results_of(children: Sequence[NodeRecord], draft: Draft) -> list[Any]:
        # Had it been redone or deleted meanwhile, its results would read as None.
        parent(draft)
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
            yield from zip(some, session.commit(partial(results_of, some)), strict=True)


def _has_own_result(child: NodeRecord) -> bool:
    """A task's steps, links and replacement are children too, but it has not spawned them."""
    is_ours = "." in child.id.rpartition(":")[2]
    return child.state is NodeState.COMPLETED and not child.awaited and not is_ours


def _read_some(scheduler: Scheduler, reads: list[Read]) -> Snapshot:
    pauses = iter(endless_retries())
    while True:
        try:
            reply = scheduler.transact(Transaction(reads=reads, may_cut=True))
            return dict(zip(reads, reply.values, strict=False))
        except OUTAGES:
            scheduler.sleep(next(pauses))
