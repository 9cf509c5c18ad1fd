"""Walks a fan-out's items, one chunk for each commit, so that memory stays flat."""

from collections.abc import Callable, Iterator
from functools import partial

from celery_tsumugi.engine import children, expansion
from celery_tsumugi.engine.code import CallbackError, Code
from celery_tsumugi.engine.draft import Draft, Expansion
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Job


class Expander:
    def __init__(self, code: Code, work: Expansion) -> None:
        self._work = work
        self._chunks: Iterator[list[Job]] = children.chunks(
            code.children(work.flow, work.node, work.inputs)
        )
        self._ahead: list[Job] | None = None
        self._count = 0

    def __str__(self) -> str:
        return self._work.ref.name

    def next_rule(self) -> Callable[[Draft], bool]:
        """The rule tells whether another must follow."""
        try:
            chunk = next(self._chunks, []) if self._ahead is None else self._ahead
            self._ahead = next(self._chunks, [])
        except CallbackError as error:
            return partial(self._fail, error.failure)
        self._count += len(chunk)
        return partial(
            expansion.stage, work=self._work, chunk=chunk, count=self._count, last=not self._ahead
        )

    def _fail(self, failure: Failure, draft: Draft) -> bool:
        expansion.fail(draft, self._work, failure)
        return False
