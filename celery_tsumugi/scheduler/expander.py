"""Scans a fan-out's items, one chunk for each commit, so that memory stays flat."""

from collections.abc import Callable, Iterator
from functools import partial

from celery_tsumugi.engine.children import expansion, staging
from celery_tsumugi.engine.definitions import CallbackError
from celery_tsumugi.engine.draft import Draft, Expansion
from celery_tsumugi.engine.world import World
from celery_tsumugi.model.jobs import Job


class Expander:
    def __init__(self, world: World, work: Expansion) -> None:
        self.work = work
        self._world = world
        self._chunks: Iterator[list[Job]] = staging.chunks(
            world.definitions.children(work.flow, work.node, work.inputs)
        )
        self._ahead: list[Job] | None = None
        self._count = 0
        self._number = -1

    def __str__(self) -> str:
        return self.work.ref.name

    def next_rule(self) -> Callable[[Draft], bool | None]:
        """Calls the callbacks for one chunk. The rule stores it, and tells whether more follow."""
        try:
            with self._world.supervise(self.work.ref):
                chunk = next(self._chunks, []) if self._ahead is None else self._ahead
                self._ahead = next(self._chunks, [])
        except CallbackError as error:
            return partial(expansion.fail, work=self.work, error=error)
        self._count += len(chunk)
        self._number += 1
        return partial(
            expansion.stage,
            work=self.work,
            number=self._number,
            chunk=chunk,
            count=self._count,
            last=not self._ahead,
        )
