"""`Run`, the handle through which users wait for a run, read it and change it.

A handle belongs to one run. If that is deleted and its id is used again, the handle raises
`ResultExpiredError` and never touches the new run.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar, cast

from celery_tsumugi.api import long_ids, outline, readers
from celery_tsumugi.api.readers import Detail
from celery_tsumugi.api.status import Box, NodeStatus, RunStatus
from celery_tsumugi.codec.numbers import unrounded
from celery_tsumugi.codec.values import encode
from celery_tsumugi.definition.canvas import result_trees
from celery_tsumugi.definition.runnable import refusing
from celery_tsumugi.eager import driving
from celery_tsumugi.engine.children import failed
from celery_tsumugi.engine.cluster import workers
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.runs import events, lifecycle, mail, resume, revisions
from celery_tsumugi.errors import (
    ConfigurationError,
    InvalidInputError,
    InvalidStateError,
    NodeNotFoundError,
    ResultExpiredError,
    RunCancelledError,
    RunFailedError,
    RunNotFoundError,
)
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.names import (
    Duration,
    Id,
    check_count,
    check_seconds,
    check_text,
    suggestion,
)
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.model.shape import NodeShape
from celery_tsumugi.model.states import RunState
from celery_tsumugi.model.transaction import Member, Range
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.scheduler.retries import no_retries
from celery_tsumugi.scheduler.session import Session
from celery_tsumugi.store import OUTAGES
from celery_tsumugi.store.waiting import deadline

T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)

_PAGE = 100
MAX_PAGE = 1000
_MAX_RUN_ID = 1000
logger = logging.getLogger("celery_tsumugi")

# `wait` asks the store this often, since notifications may be lost.
_POLL = 1.0
_PAUSE_IN_OUTAGE = 0.25


def check_run_id(run_id: object) -> str:
    if not isinstance(run_id, str) or not run_id.isprintable() or len(run_id) > _MAX_RUN_ID:
        raise RunNotFoundError("no such run: a run's id is short text, like 'name:id'")
    return run_id


class Run(Generic[R_co]):
    """It holds no state of the run: every call asks the store."""

    def __init__(self, runtime: Runtime, record: RunRecord, *, created: bool = False) -> None:
        self.id = record.id
        self.flow = record.flow
        self.group = record.group
        # False if `start` found a run with this id.
        self.created = created
        self._shape = record.shape
        self._runtime = runtime
        self._nonce = record.nonce
        # With the number of resumes that it was made after.
        self._async_result: tuple[int, Any] | None = None

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    @property
    def graph(self) -> Sequence[NodeShape]:
        """The declared nodes, as they were when the run started."""
        return self._runtime.registry.described(self._shape).nodes

    @property
    def async_result(self) -> Any:
        """What ``apply_async()`` of this canvas would have given. A resume needs a new one."""
        run = self._runtime.read(self._record)
        if run.shape.is_flow or not run.shape.has_canvas:
            raise InvalidStateError(f"run {self.id!r} is not a canvas's; use wait() or status()")
        if self._async_result is None or self._async_result[0] != run.epoch:
            # Were the old one collected later, it would end the subscriptions of the new.
            self._async_result = None
            ids = self._runtime.read(self._result_ids)
            result = self._runtime.async_result(ids, is_resumed=run.epoch > 0)
            self._async_result = run.epoch, result
        return self._async_result[1]

    def wait(self, timeout: Duration | None = None) -> R_co:
        """Waits for the run's end, also through outages of the store, and returns its result."""
        with refusing(InvalidInputError):
            seconds = math.inf if timeout is None else check_seconds(timeout, "timeout", zero=True)
        give_up = time.monotonic() + seconds
        runtime, has_warned = self._runtime, False
        with deadline(give_up), runtime.scheduler.store.listen(self.id) as pause:
            while True:
                try:
                    finished, result = Session(runtime.scheduler, no_retries).commit(self._outcome)
                    if finished:
                        return cast(R_co, result)
                    trouble = ""
                except OUTAGES as error:
                    trouble = f" ({error})"
                    if isinstance(error, ConfigurationError) and not has_warned:
                        logger.warning("The store refuses; waiting until that is mended. %s", error)
                        has_warned = True
                if driving.get() is runtime:
                    raise InvalidStateError(
                        f"run {self.id!r} goes on only after the task that waits for it, since "
                        "both run in this process. Use step.do(name, flow, input) or a subflow."
                    )
                if (left := give_up - time.monotonic()) <= 0:
                    trouble = trouble or _lack_of_workers(runtime)
                    raise TimeoutError(
                        f"run {self.id!r} has not finished in {seconds:g} s{trouble}"
                    )
                if trouble:
                    time.sleep(min(left, _PAUSE_IN_OUTAGE))
                else:
                    pause(min(left, _POLL))

    def status(self, *, detail: Detail = "all") -> RunStatus:
        registry = self._runtime.registry
        return self._runtime.read(
            lambda d: readers.run_status(d, registry, self._record(d), detail)
        )

    def node(self, id: Id, *, detail: Detail = "all") -> NodeStatus:
        node_id = str(id)
        if node_id.isprintable() and (found := self._statuses([self._stored_id(node_id)], detail)):
            return found[0]
        hint = suggestion(node_id, (node.id for node in self.graph))
        raise NodeNotFoundError(f"run {self.id!r} has no node {node_id!r}{hint}")

    def nodes(self, *, detail: Detail = "all") -> Iterator[NodeStatus]:
        """Yields the declared nodes in their order, each followed by its descendants."""
        # No recursion, since spawned trees have no bound on their depth.
        stack = [self._all_children(None, detail)]
        while stack:
            if (node := next(stack[-1], None)) is None:
                stack.pop()
                continue
            yield node
            if node.children:
                stack.append(self._all_children(node.id, detail))

    def children(
        self,
        parent: str | None = None,
        *,
        failed: bool = False,
        after: str | None = None,
        limit: int = _PAGE,
        detail: Detail = "own",
    ) -> list[NodeStatus]:
        """A page of a node's children, or of the declared nodes. ``after`` is a node's id."""
        with refusing(InvalidInputError):
            check_count(limit, "limit", most=MAX_PAGE)
            if failed and parent is None:
                raise ValueError("failed=True needs a parent")
        if parent is not None:
            parent, after = self._stored_id(parent), after and self._stored_id(after)
            return self._statuses(
                self._runtime.read(partial(self._child_ids, parent, failed, after, limit)), detail
            )
        ids = [node.id for node in self.graph]
        if after is not None and after not in ids:
            raise NodeNotFoundError(f"run {self.id!r} has no declared node {after!r}")
        return self._statuses(ids[0 if after is None else ids.index(after) + 1 :][:limit], detail)

    def outline(self, node: Id | None = None, *, after: str | None = None) -> list[Box]:
        """The graph of the run, or of one node, with each canvas as its tasks. Large parts fold.

        A box comes after those that it follows. ``after`` is a step of a long chain, and unfolds
        the next ones.
        """
        top = None if node is None else self.node(node, detail="none").id
        registry = self._runtime.registry
        step = after and self._stored_id(after)
        return self._runtime.read(lambda d: outline.boxes(d, registry, self._record(d), top, step))

    def cancel(self, grace: Duration | None = None, *, if_revision: str | None = None) -> None:
        """Nodes that have not started never will. Running ones are given up after ``grace``."""
        with refusing(InvalidInputError):
            seconds = None if grace is None else check_seconds(grace, "grace", zero=True)
        self._change(lambda draft, run: lifecycle.cancel(draft, run, seconds), if_revision)

    def resume(self, from_node: Id | None = None, *, if_revision: str | None = None) -> None:
        """Keeps what has completed. ``from_node`` also redoes that node and all downstream."""
        node_id = None if from_node is None else str(from_node)
        self._change(lambda draft, run: resume.resume(draft, run, node_id), if_revision)

    def send(self, name: str, value: object = None, *, if_revision: str | None = None) -> None:
        """Sends an event. Its value is kept until the run asks for it."""
        with refusing(InvalidInputError):
            name = check_text(name, "an event's name")
        limit = self._runtime.registry.settings.max_value_size
        text = encode(unrounded(value), limit, f"the event {name!r}")
        self._change(lambda draft, run: events.send(draft, run, name, text), if_revision)

    def post(
        self,
        topic: Id,
        value: object = None,
        *,
        id: Id | None = None,
        if_revision: str | None = None,
    ) -> bool:
        """Queues a message for ``step.receive``. Gives False if this ``id`` was posted before."""
        with refusing(InvalidInputError):
            name = check_text(topic, "a message's topic")
            post_id = None if id is None else check_text(id, "a message's id")
        limit = self._runtime.registry.settings.max_value_size
        text = encode(unrounded(value), limit, f"the message of {name!r}")
        return self._change(lambda d, run: mail.post(d, run, name, text, post_id), if_revision)

    def _change(self, change: Callable[[Draft, RunRecord], T], if_revision: str | None) -> T:
        if not isinstance(if_revision, str | None):
            raise InvalidInputError(
                f"if_revision must be the text in a status's `revision`, not {if_revision!r}"
            )

        def rule(draft: Draft) -> T:
            run = self._record(draft)
            if if_revision is not None:
                revisions.check(run, if_revision)
            return change(draft, run)

        return self._runtime.change(rule)

    def _record(self, draft: Draft) -> RunRecord:
        run = draft.records.run(self.id)
        if run is None or run.deleting or run.nonce != self._nonce:
            raise ResultExpiredError(
                f"run {self.id!r} was deleted after its keep time; see tsumugi_keep_finished, "
                "tsumugi_keep_failed and the flow's keep"
            )
        return run

    def _result_ids(self, draft: Draft) -> str:
        page = partial(keys.plan, self._record(draft).plan_id)
        names = result_trees.page_names(draft.data.peek(page(result_trees.FIRST_PAGE)))
        draft.data.need(map(page, names))
        return "".join(draft.data.peek(page(name)) for name in names)

    def _outcome(self, draft: Draft) -> tuple[bool, Any]:
        run = self._record(draft)
        if run.state is RunState.CANCELLED:
            raise RunCancelledError(f"run {self.id!r} was cancelled")
        if run.state is RunState.FAILED:
            error = run.error or Failure(run.state)
            raise RunFailedError(
                self.id, run.error_node, error.type, error.message, error.traceback
            )
        if not run.finished:
            return False, None
        return True, readers.result_of_run(draft, self._runtime.registry, run)

    def _stored_id(self, given: str) -> str:
        return self._runtime.read(lambda draft: long_ids.stored_id(draft, self.id, given))

    def _statuses(self, node_ids: Sequence[str], detail: Detail) -> list[NodeStatus]:
        registry = self._runtime.registry
        return self._runtime.read(
            lambda d: readers.node_statuses(d, registry, self._record(d), node_ids, detail)
        )

    def _child_ids(
        self, parent: str, only_failed: bool, after: str | None, limit: int, draft: Draft
    ) -> list[str]:
        if not f"{parent}{after}".isprintable():
            return []
        key = keys.children(self.id, parent)
        if (index := -1 if after is None else draft.data.peek(Member(key, after))) is None:
            return []
        if only_failed:
            return failed.page(draft, self.id, parent, index, limit)
        return [name for name, _ in draft.data.peek(Range(key, limit, index))]

    def _all_children(self, parent: str | None, detail: Detail) -> Iterator[NodeStatus]:
        after = None
        while page := self.children(parent, after=after, detail=detail):
            yield from page
            if len(page) < _PAGE:
                return
            after = page[-1].id


def _lack_of_workers(runtime: Runtime) -> str:
    with suppress(*OUTAGES):
        if not Session(runtime.scheduler, no_retries).commit(workers.live):
            return "; no `celery worker` with Tsumugi(app) is running on this store"
    return ""
