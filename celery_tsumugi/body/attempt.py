"""Holds the state of one running attempt, which its context and its steps share.

Every write of a body goes through `Attempt.commit`, which first checks that the attempt's token
still holds the node. Once it does not, the attempt is lost and writes nothing more.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from celery import Task

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.codec.values import encode
from celery_tsumugi.definition.canvas.planning import Planner
from celery_tsumugi.definition.canvas.recorder import Steps
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.engine.cluster import holders
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import attempts
from celery_tsumugi.errors import InvalidInputError, StoreRefusedError
from celery_tsumugi.model.jobs import Job
from celery_tsumugi.model.outcomes import Backend, Outcome
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.scheduler.retries import Retries, no_retries
from celery_tsumugi.scheduler.session import Session
from celery_tsumugi.store import OUTAGES

logger = logging.getLogger("celery_tsumugi")

T = TypeVar("T")

# After a failure, optional commits are left out for this many times as long as the failure took.
_PAUSE_FACTOR = 3
# Set on the error for a result that cannot be stored. A stored error keeps its attributes.
_UNSTORABLE_IN = "unstorable_in_epoch"


class Halt(BaseException):
    """Unwinds a body, past any ``except Exception``, to end the attempt with this outcome."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


@dataclass
class Scope:
    """The body of a workflow, or of one step."""

    name: str = ""
    # The thread or the coroutine that runs it, which may start others.
    branch: object = field(default_factory=threading.current_thread)
    outer: "Scope | None" = None
    # By branch, the failures of its steps that are not known to be caught; see `catching`.
    failures: dict[object, list[Any]] = field(default_factory=dict)
    # It is raised again if the code catches it, or takes more steps in a `finally` block.
    halt: Halt | None = None
    # Whether its latest step was skipped while replaying to find the clean-ups.
    skipped: bool = False

    def raise_halt(self) -> None:
        if self.halt:
            raise self.halt

    def halt_all(self, halt: Halt) -> None:
        """Halts it and the scopes around it."""
        self.halt = halt
        if self.outer:
            self.outer.halt_all(halt)


@dataclass(slots=True)
class CeleryUse:
    """What `body.canvas` and `body.backend_states` have seen a task do."""

    backend: Backend = Backend.UNTOUCHED
    # The last state that its body has stored for itself, and the value.
    own_state: tuple[str, Any] = ("", None)
    # What the body has left in its request.
    halts: bool = False
    own_steps: Sequence[Any] = ()
    callbacks: Any = None
    errbacks: Any = None
    has_called_errbacks: bool = False
    shares_request: bool = False
    # The pages of the plan with what it has added to its chord before a `retry()`.
    added_before: Sequence[str] = ()
    # The result ids of the next step.
    children: Sequence[Any] = ()
    # It plans all that the task sends through its run.
    planner: Planner | None = None
    replacement: Job | None = None
    inserts: bool = False
    linked: list[Steps] = field(default_factory=list)


current_scope: ContextVar[Scope | None] = ContextVar("tsumugi_scope", default=None)


class Attempt:
    outcome: Outcome | None = None
    # Its `Replay`, once it has asked for a step.
    replay: Any = None
    # A value of a step that could not be stored or rebuilt. The attempt ends with it.
    fatal: Exception | None = None
    # Set once Celery's tracer has called the task, which may then call itself.
    entered = False
    # The signature that `Task.retry` would have sent.
    retry: Any = None
    # With `pydantic=True`: what the function returned, and what Celery made of that.
    undumped: Any = None
    dumped: Any = None
    # Its arguments as they are stored.
    payload = ""
    # Its request's `ignore_result`.
    is_ignored = True
    # As of the last contact with the store.
    lost = aborted = False
    in_store = False
    _try_again_at: float | None = None

    def __init__(
        self, registry: Registry, session: Session, node: NodeRecord, task: Task, task_id: str
    ) -> None:
        self.registry = registry
        self.session = session
        self.node = node
        self.token = node.token or ""
        self.task = task
        self.task_id = task_id
        self.scope = Scope()
        self.spawned: dict[str, Job] = {}
        self.celery = CeleryUse()
        # By name. Each returns the text of its error, or None.
        self.clean_ups: dict[str, Callable[[], str | None]] = {}
        self.contact_at = time.monotonic()
        # Steps run on threads, and an interruption must not cut an exchange with the store.
        self.lock = threading.RLock()
        # The timeout runs on our own clock, so that heartbeats count during an outage, and a jump
        # of the store's clock does not.
        self._elapsed = session.scheduler.elapsed
        self._timeout = (node.due or 0) - (node.claimed_at or 0)
        self._late_at = None if node.due is None else self._elapsed() + self._timeout

    def heartbeat(self, progress: str | None = None) -> None:
        if self._late_at is not None and not self.is_late:
            self._late_at = self._elapsed() + self._timeout
        # The time is taken for each try, since the first may find that the clock has jumped.
        self.try_commit(
            lambda draft, node: attempts.heartbeat(draft, node, progress, self.timeout_at)
        )

    @property
    def timeout_at(self) -> float | None:
        """When the attempt times out, by the store's clock."""
        if self._late_at is None:
            return None
        return round(self.now + (self._late_at - self._elapsed()), 4)

    @property
    def is_late(self) -> bool:
        return self._late_at is not None and self._elapsed() >= self._late_at

    @property
    def now(self) -> float:
        return self.session.scheduler.estimated_now()

    def idempotency_key(self, step: str) -> str:
        node = self.node
        return digest(
            "\n".join((node.run.id, node.run.nonce, node.id, node.idempotency_salt, step))
        )

    def commit(
        self, change: Callable[[Draft, NodeRecord], T], retries: Retries | None = None
    ) -> T | None:
        """Does nothing, and sets `lost`, if the token has gone stale."""
        with self.lock:
            if self.lost:
                return None
            self.in_store, began = True, self._elapsed()
            try:
                node, value = self.session.commit(partial(self._if_held, change), retries)
            except OUTAGES:
                # The wait for a silent store is not the body's time.
                if self._late_at is not None:
                    self._late_at += self._elapsed() - began
                raise
            finally:
                self.in_store = False
            self.contact_at = time.monotonic()
            self.node = node or self.node
            self.lost, self.aborted = node is None, self.node.abort is not None
            return value

    def _if_held(
        self, change: Callable[[Draft, NodeRecord], T], draft: Draft
    ) -> tuple[NodeRecord | None, T | None]:
        node = holders.held(draft, self.node.run.id, self.node.id, self.token)
        return node, change(draft, node) if node else None

    def try_commit(self, change: Callable[[Draft, NodeRecord], object]) -> None:
        """Commits what the body can do without. If the store fails, the change is dropped."""
        # Neither SQLite nor a skipped commit yields to other greenlets, such as the renewer.
        self.session.scheduler.sleep(0)
        began = self._elapsed()
        if self._try_again_at is not None and began < self._try_again_at:
            return
        try:
            self.commit(change, no_retries)
        except (*OUTAGES, StoreRefusedError) as error:
            if self._try_again_at is None:
                lost = "%s %s goes on, but its heartbeats and logs may not be stored. %s"
                logger.warning(lost, self.node.run.id, self.node.id, error)
            self._try_again_at = self._elapsed() + _PAUSE_FACTOR * (self._elapsed() - began)

    def encode_result(self, value: object, what: str) -> str:
        try:
            return encode(value, self.registry.settings.max_value_size, what)
        except InvalidInputError as error:
            setattr(error, _UNSTORABLE_IN, self.node.run.epoch)
            raise

    def is_unstorable_result(self, error: BaseException | None) -> bool:
        """The work behind such a result has had its effect, so only a resume may repeat it."""
        epoch = getattr(error, _UNSTORABLE_IN, None)
        return isinstance(error, InvalidInputError) and epoch == self.node.run.epoch

    def is_stale(self, older_than: float) -> bool:
        return time.monotonic() - self.contact_at > older_than


current_attempt: ContextVar[Attempt | None] = ContextVar("tsumugi_attempt", default=None)
