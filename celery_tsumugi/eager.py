"""Runs flows in the calling process, for `task_always_eager` and for the test helpers.

The tasks and the engine are the real ones. The store is in memory, a list stands in for the broker,
and the clock skips to the next timer whenever there is nothing else to do.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from celery import Task, states
from celery.result import EagerResult

from celery_tsumugi import compat
from celery_tsumugi.broker import backend_states, local_messages
from celery_tsumugi.definition.canvas import result_trees
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.world import Confidence
from celery_tsumugi.errors import FlowNotFoundError
from celery_tsumugi.model import keys
from celery_tsumugi.model.canvas import BackendWrite, FinalState
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.messages import Kept, Message, Notice, Receipt
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.model.transaction import Range
from celery_tsumugi.runtime import Runtime, announce
from celery_tsumugi.scheduler.core import Publisher, Scheduler
from celery_tsumugi.scheduler.session import Session
from celery_tsumugi.scheduler.timers import Timers
from celery_tsumugi.store.memory import MemoryStore
from celery_tsumugi.worker import wrapper
from celery_tsumugi.worker.executor import Delivery
from celery_tsumugi.worker.pool import WORKER_INFO, WorkerInfo

T = TypeVar("T")

_BOOT = "local"
_CENTURIES = 1e10


# What a task starts while it runs locally runs locally too.
driving: ContextVar["LocalRuntime | None"] = ContextVar("tsumugi_driving", default=None)


class _Queue(Publisher):
    def __init__(self) -> None:
        self.messages: deque[Message] = deque()
        self.refs: list[Ref] = []
        # It stands in for Celery's result backend too.
        self.states: dict[str, FinalState] = {}

    def send(self, messages: Sequence[Message], has_time: object = None) -> list[Receipt]:
        for message in messages:
            self.messages += message.split() if message.split else [message]
        return []

    def keep(self, message: Message) -> Kept:
        return local_messages.without_broker(message)

    def advance(self, refs: Sequence[Ref], queue: str | None = None) -> None:
        self.refs += refs

    def send_probe(self, queue: str, sent_at: float) -> None:
        """No message gets lost here."""

    def write_to_backend(self, writes: Sequence[BackendWrite]) -> list[Ref]:
        self.states |= {each.task_id: each for each in writes if isinstance(each, FinalState)}
        return [each.ref for each in writes]

    def backlog(self, queue: str) -> int:
        return len(self.messages)


class LocalRuntime(Runtime):
    """Each change is followed by all that it leads to, until only events could lead further."""

    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        self._queue = _Queue()
        self._skipped = 0.0
        self._claims: set[str] = set()
        self._store = MemoryStore(lambda: time.time() + self._skipped)
        self._driving = threading.Lock()

    def _open(self) -> Scheduler:
        return Scheduler(
            self._store,
            self._queue,
            self.definitions,
            # No worker can be lost here, however far the clock jumps.
            replace(self.registry.settings, lease=_CENTURIES),
            self.on_notice,
            elapsed=lambda: time.monotonic() + self._skipped,
            is_eager=True,
        )

    def on_notice(self, notice: Notice) -> None:
        announce(notice)

    def async_result(self, ids: str, *, is_resumed: bool) -> Any:
        return result_trees.load(ids, self._eager_result, self.registry.app.GroupResult)

    def _eager_result(self, task_id: str) -> EagerResult:
        if (final := self._queue.states.get(task_id)) is None:
            return EagerResult(task_id, None, states.PENDING)
        state, value, traceback = backend_states.ending_of(self.registry, final)
        if state != states.SUCCESS:
            value = self.registry.app.backend.exception_to_python(value)
        return EagerResult(task_id, value, state, traceback)

    def commit_only(self, rule: Callable[[Draft], T]) -> T:
        """Commits a rule, but runs none of the tasks that it leads to."""
        return super().change(rule)

    def change(self, rule: Callable[[Draft], T]) -> T:
        value = self.commit_only(rule)
        # A task that starts a run leaves it to the loop that is running the task.
        if driving.get() is not self:
            with self._driving:
                marked = driving.set(self)
                try:
                    self._drive()
                finally:
                    driving.reset(marked)
        return value

    def _drive(self) -> None:
        timers = Timers(self.scheduler, _BOOT, self._new_session, _raise)
        queue = self._queue
        while True:
            timers.add(queue.refs)
            queue.refs.clear()
            if timers.work:
                timers.work_once()
            elif queue.messages:
                self.deliver(queue.messages.popleft())
            elif timer := self._next_timer():
                ref, due = timer
                self._skipped += max(0, due - self.scheduler.now() + 0.001)
                timers.add([ref])
            else:
                return

    def _new_session(self) -> Session:
        """This process is the keeper and the pool in one."""
        holder = Holder(_BOOT, "", os.getpid())
        return Session(
            self.scheduler, confidence=Confidence.STEADY, holder=holder, claims=self._claims
        )

    def _next_timer(self) -> tuple[Ref, float] | None:
        """Schedules do not fire, and finished runs are kept."""
        for name, due in self._store.range(Range(keys.TIMERS, 2**31)):
            ref = Ref.parse(name)
            if ref.kind == "run" and self.read(partial(_is_finished, ref)):
                self._store.place(keys.timer(ref), None)
            elif (
                ref.kind not in ("schedule", "tags") and due < self.scheduler.now() + _CENTURIES / 4
            ):
                return ref, due
        return None

    def deliver(self, message: Message) -> None:
        if (task := self.registry.task(message.task)) is None:
            error = FlowNotFoundError(f"task {message.task!r} is not registered in this process")
            self.commit_only(
                lambda d: delivery.refused(d, message.entries, NodeState.FAILED, Failure.of(error))
            )
            return
        envelope, request, *_ = local_messages.without_broker(message)
        request |= {"hostname": _BOOT, WORKER_INFO: WorkerInfo(_BOOT, os.getpid(), ())}
        Delivery(self, _tracer_of, task, message.task_id, envelope, request).run()


def _is_finished(ref: Ref, draft: Draft) -> bool:
    run = draft.records.run(ref.owner)
    return run is None or run.finished


def _tracer_of(task: Task) -> compat.Tracer:
    wrapper.patch(task)
    return compat.eager_tracer(task)


def _raise(error: Exception, timer: str) -> None:
    raise error
