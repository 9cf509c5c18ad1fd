"""The half of `Run` that only reads."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, TypeGuard

from celery_tsumugi.api import long_ids, outline, readers, waits
from celery_tsumugi.api.readers import Detail
from celery_tsumugi.api.status import Awaited, Box, NodeStatus, RunStatus
from celery_tsumugi.definition.canvas import result_trees
from celery_tsumugi.definition.runnable import refusing
from celery_tsumugi.engine.children import failed
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.errors import (
    InvalidInputError,
    InvalidStateError,
    NodeNotFoundError,
    ResultExpiredError,
    RunNotFoundError,
)
from celery_tsumugi.model import keys
from celery_tsumugi.model.names import (
    Id,
    check_count,
    node_suggestion,
)
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.model.shape import NodeShape
from celery_tsumugi.model.transaction import Member, Range
from celery_tsumugi.runtime import Runtime

_PAGE = 100
MAX_PAGE = 1000
_MAX_RUN_ID = 1000


def is_run_id(text: object) -> TypeGuard[str]:
    return isinstance(text, str) and text.isprintable() and len(text) <= _MAX_RUN_ID


def check_run_id(run_id: object) -> str:
    if not is_run_id(run_id):
        raise RunNotFoundError("no such run: a run's id is short text, like 'name:id'")
    return run_id


class RunReader:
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

    def status(self, *, detail: Detail = "all") -> RunStatus:
        registry = self._runtime.registry
        return self._runtime.read(
            lambda d: readers.run_status(d, registry, self._record(d), detail)
        )

    def node(self, id: Id, *, detail: Detail = "all") -> NodeStatus:
        node_id = str(id)
        if node_id.isprintable() and (found := self._statuses([self._stored_id(node_id)], detail)):
            return found[0]
        hint = node_suggestion(node_id, [node.id for node in self.graph])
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
        cancelled: bool = False,
        after: str | None = None,
        limit: int = _PAGE,
        detail: Detail = "own",
    ) -> list[NodeStatus]:
        """A page of a node's children, or of the declared nodes. ``after`` is a node's id.

        ``failed`` and ``cancelled`` leave out all other children.
        """
        with refusing(InvalidInputError):
            check_count(limit, "limit", most=MAX_PAGE)
            if (failed or cancelled) and parent is None:
                raise ValueError(f"{'failed' if failed else 'cancelled'}=True needs a parent")
        if parent is not None:
            parent, after = self._stored_id(parent), after and self._stored_id(after)
            read = partial(self._child_ids, parent, failed, cancelled, after, limit)
            return self._statuses(self._runtime.read(read), detail)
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

    def awaited(self) -> Awaited:
        """The names that `send` and `post` would be heard under. A subflow has its own."""
        return self._runtime.read(lambda draft: waits.awaited(draft, self._record(draft)))

    def _record(self, draft: Draft) -> RunRecord:
        run = draft.records.run(self.id)
        if run is None or run.deleting or run.nonce != self._nonce:
            raise ResultExpiredError(
                f"run {self.id!r} was deleted, by delete() or after its keep time; see "
                "tsumugi_keep_finished, tsumugi_keep_failed and the flow's keep"
            )
        return run

    def _result_ids(self, draft: Draft) -> str:
        page = partial(keys.plan, self._record(draft).plan_id)
        names = result_trees.page_names(draft.data.peek(page(result_trees.FIRST_PAGE)))
        draft.data.need(map(page, names))
        return "".join(draft.data.peek(page(name)) for name in names)

    def _stored_id(self, given: str) -> str:
        return self._runtime.read(lambda draft: long_ids.stored_id(draft, self.id, given))

    def _statuses(self, node_ids: Sequence[str], detail: Detail) -> list[NodeStatus]:
        registry = self._runtime.registry
        return self._runtime.read(
            lambda d: readers.node_statuses(d, registry, self._record(d), node_ids, detail)
        )

    def _child_ids(
        self,
        parent: str,
        wants_failed: bool,
        wants_cancelled: bool,
        after: str | None,
        limit: int,
        draft: Draft,
    ) -> list[str]:
        if not f"{parent}{after}".isprintable():
            return []
        key = keys.children(self.id, parent)
        if (index := -1 if after is None else draft.data.peek(Member(key, after))) is None:
            return []
        if wants_failed != wants_cancelled:
            return failed.page(draft, self.id, parent, index, limit, cancelled=wants_cancelled)
        if wants_failed:
            # This set holds both kinds.
            key = keys.failed_children(self.id, parent)
        return [name for name, _ in draft.data.peek(Range(key, limit, index))]

    def _all_children(self, parent: str | None, detail: Detail) -> Iterator[NodeStatus]:
        after = None
        while page := self.children(parent, after=after, detail=detail):
            yield from page
            if len(page) < _PAGE:
                return
            after = page[-1].id
