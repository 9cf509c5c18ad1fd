"""Runs one message in a process of the pool. `Delivery.run` lists the stages.

No body starts before its node is claimed in the store. The commit of its outcome may claim the next
node, of the same `batch` or an `inline` one, which the message then *carries* without the broker.
"""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import copy_context
from functools import partial
from typing import Any

from celery import Task, states

from celery_tsumugi import compat, telemetry
from celery_tsumugi.blocks import contextmanager
from celery_tsumugi.body import execution
from celery_tsumugi.body.attempt import Attempt, current_attempt, current_scope
from celery_tsumugi.body.context import NodeContext, current_context
from celery_tsumugi.body.execution import NotNeeded
from celery_tsumugi.broker import isolation, message_format
from celery_tsumugi.broker.publisher import is_limited
from celery_tsumugi.engine.canvas import values
from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import attempts, claims
from celery_tsumugi.engine.nodes.claims import Claim, Claimant
from celery_tsumugi.errors import InvalidInputError, StoreFormatError
from celery_tsumugi.model import keys
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.messages import Entry
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.model.outcomes import (
    Backend,
    Lost,
    Outcome,
    Raised,
    Stopped,
    Succeeded,
    TimedOut,
)
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.scheduler.retries import endless_retries
from celery_tsumugi.scheduler.session import Rule, Session, log_failure
from celery_tsumugi.worker import observing
from celery_tsumugi.worker.advance import attempt_ended
from celery_tsumugi.worker.pool import (
    CHECK_INTERVAL,
    WORKER_INFO,
    PoolSession,
    WorkerInfo,
    before_slow_callbacks,
)
from celery_tsumugi.worker.reports import Report
from celery_tsumugi.worker.scratchpads import RESULT_WAIT, SCRATCHPAD_SIZE, Note, Scratchpad
from celery_tsumugi.worker.task_requests import TaskRequests

logger = logging.getLogger("celery_tsumugi")

# After this long, a message stops carrying further nodes, so that other messages get their turn.
_CARRY_SECONDS = 1.0
# A callback that is slow in an outcome's commit is interrupted well within this time.
_TIME_FOR_CALLBACKS = 5 * CHECK_INTERVAL


class Delivery:
    def __init__(
        self,
        runtime: Runtime,
        tracer_of: Callable[[Task], compat.Tracer],
        task: Task,
        task_id: str,
        kwargs: dict[str, Any],
        request: dict[str, Any],
        scratchpad: Scratchpad | None = None,
    ) -> None:
        self._registry = runtime.registry
        self._tracer_of = tracer_of
        # A spawned process runs a copy of the app, with tasks of its own.
        self._tasks = task.app.tasks
        self._task_id = task_id
        self._request = request
        self._worker = worker = WorkerInfo(*request.pop(WORKER_INFO))
        self._message = kwargs
        self._entries = message_format.entries(kwargs)
        self._requests = TaskRequests(request, self._entries[0], runtime.has_workers)
        self._unclaimed = deque(self._entries)
        holder = Holder(worker.boot, self._entries[0].dispatch_id, os.getpid())
        may_swap = not message_format.has_additions(kwargs)
        self._claimant = Claimant(holder, request.get("hostname") or "", may_swap)
        self._scratchpad = scratchpad
        self._session = PoolSession(runtime, worker, scratchpad)
        self._time_limit_at = time.monotonic() + (worker.time_limit or math.inf)
        self._carry_until = time.monotonic() + (0 if worker.limited else _CARRY_SECONDS)
        # What Celery's tracer returned for the first node. It is the result of the message.
        self._first_result: Any = None

    def run(self) -> Any:
        """Returns what Celery's tracer would."""
        try:
            while self._unclaimed and (self._first_result is None or self._may_carry()):
                node = self._claim()
                while node:
                    attempt = self._begin(node)
                    outcome = self._execute(attempt)
                    with isolation.continuing(node.run.id if attempt.entered else None):
                        node = self._report(attempt, outcome, carry=self._may_carry())
            if self._unclaimed:
                self._session.commit(partial(delivery.send_again, entries=self._unclaimed))
        except StoreFormatError as error:
            # A keeper that can read it will find it unclaimed, and send it again.
            log_failure(f"run {self._entries[0].run_id!r}", error)
            if self._scratchpad:
                self._scratchpad.wipe()
        return self._first_result or compat.trace_result(NotNeeded(), states.IGNORED)

    def _claim(self) -> NodeRecord | None:
        self._session.active_claims = {}
        with self._claiming_callbacks():
            is_first = self._first_result is None and self._unclaimed[0] is self._entries[0]
            claimant = self._claimant._replace(task_id=self._task_id if is_first else None)
            rule = partial(claims.claim, entry=self._unclaimed[0], claimant=claimant)
            claim = self._session.commit(rule)
        return self._follow_up(claim, carry=False)

    def _begin(self, node: NodeRecord) -> Attempt:
        is_own = node.ref[1:] == self._entries[0][:2]
        is_as_sent = is_own and self._first_result is None and not node.role
        task_id = self._task_id if is_as_sent else node.task_id
        # The main process knows only of the message's first node.
        if self._scratchpad and not is_own:
            self._scratchpad.write(Note(node.ref.name, task_id))
        return Attempt(self._registry, self._session, node, self._tasks[node.task], task_id)

    def _execute(self, attempt: Attempt) -> Outcome:
        # Celery sends the events of the first node.
        sends_events = self._worker.events and self._first_result is not None
        try:
            if sends_events:
                observing.send_start_events(attempt, self._claimant.hostname)
            outcome, result = copy_context().run(self._trace, attempt)
        except BaseException as error:
            # In a pool's own process, the main process reports it, and knows the cause better.
            if os.getpid() == self._worker.pid and (last := attempt.outcome or _death(error)):
                self._report(attempt, last, carry=False)
            raise
        self._first_result = self._first_result or result
        if sends_events:
            observing.send_end_event(attempt, self._claimant.hostname, outcome)
        if metrics := telemetry.metrics():
            waited, ran = observing.durations(attempt, self._entries)
            metrics.time(attempt.node.run.flow, attempt.node.task, waited, ran)
        return outcome

    def _report(self, attempt: Attempt, outcome: Outcome, *, carry: bool) -> NodeRecord | None:
        """Stores the outcome. Returns the next node, if that commit or a follow-up claims one."""
        session = self._session
        report = Report(attempt, outcome, partial(self._claim_next, carry, None))
        # Threads that the body left behind may still be using the session.
        with attempt.lock, self._claiming_callbacks():
            attempt.lost, node, waited = True, attempt.node, session.callback_seconds
            definition = f"{node.run.flow}|{node.declared.id if node.declared else ''}"
            if self._save_result(attempt, outcome, definition):
                session.world.trusted_run = node.run.id
                session.active_claims = {node.ref: attempt.token}
            attempt_ended.send(sender=None, report=report)
            if session.callback_seconds - waited > RESULT_WAIT:
                before_slow_callbacks.add(definition)
        if report.error:
            raise report.error
        if self._scratchpad:
            self._scratchpad.wipe()
        return self._follow_up(report.answer, carry=carry)

    def _follow_up(self, claim: Claim | None, *, carry: bool) -> NodeRecord | None:
        """Does what a commit has left to do, and returns the node to run next."""
        is_dealt_with = claim and self._unclaimed and not claim.displaced
        entry = self._unclaimed.popleft() if is_dealt_with else None
        node = claim.node if claim else None
        if node is None:
            # A join, or the successor of a fan-out, is decided only now.
            claim_inline = partial(self._claim_next, carry and not self._unclaimed, entry)
            with self._claiming_callbacks():
                claim = self._session.follow_up(claim_inline)
            node = claim.node if claim else None
        if node:
            self._session.follow_up()
        return node

    # The rest serves the stages above.

    def _may_carry(self) -> bool:
        return time.monotonic() < self._carry_until

    def _claim_next(self, carry: bool, last: Entry | None, draft: Draft) -> Claim | None:
        """Claims the next entry of the batch, or else an `inline` node of this draft.

        The ``last`` entry comes first, if its own claim had to wait for callbacks.
        """
        # A claimed node's timeout is running, so it must not wait for callbacks.
        if draft.calls.claims or not (carry or last):
            return None
        claimant = self._claimant._replace(lag=self._session.scheduler.estimated_now() - draft.now)
        if last and (node := claims.claim_after_options(draft, last, claimant)):
            return Claim(node)
        if not carry:
            return None
        if self._unclaimed:
            return claims.claim(draft, self._unclaimed[0], claimant)
        node = claims.claim_inline(draft, claimant, self._may_inline)
        return Claim(node) if node else None

    def _may_inline(self, name: str, queue: str) -> bool:
        task = self._tasks.get(name)
        if task is None or queue not in self._worker.queues:
            return False
        return not is_limited(task) and name not in self._worker.newly_limited

    @contextmanager
    def _claiming_callbacks(self) -> Iterator[None]:
        """Lets commits claim callbacks, unless the message's time limit would cut those short."""
        world = self._session.world
        world.holder = None if self._worker.time_limit else self._claimant.holder
        try:
            yield
        finally:
            world.holder = world.trusted_run = None

    def _save_result(self, attempt: Attempt, outcome: Outcome, definition: str) -> bool:
        """Leaves a result with the main process. Tells whether callbacks may delay its commit."""
        if not self._scratchpad or not isinstance(outcome, Succeeded):
            return False
        has_more = outcome.spawned or outcome.pieces or outcome.halts or outcome.restart
        if has_more or outcome.backend is Backend.BEHIND:
            return False
        now, ref, token = time.monotonic(), attempt.node.ref, attempt.token
        saved = token, outcome.result, outcome.undoable, now, definition
        note = Note(ref.name, attempt.task_id, [(ref, token)], *saved)
        is_safe = len(outcome.result) < SCRATCHPAD_SIZE and self._scratchpad.write(note)
        has_time = attempt.timeout_at is None and now + _TIME_FOR_CALLBACKS < self._time_limit_at
        return is_safe and has_time and definition not in before_slow_callbacks

    def _trace(self, attempt: Attempt) -> tuple[Outcome, Any]:
        """Runs the body through Celery's tracer. Returns the outcome, and the tracer's result."""
        node, task = attempt.node, attempt.task
        if node.role:
            payload = self._session.view(partial(values.payload_of, node=node))
            payload = values.whole(self._read, node.run.id, payload, self._session.view)
        else:
            payload = self._session.peek(keys.payload(node.run.id, node.id))
        attempt.payload = payload
        try:
            args, kwargs = self._registry.arguments(task.name, payload)
        except Exception as error:
            refusal = Raised(Failure.of(error), recoverable=False, input_refused=True)
            return refusal, compat.trace_result(error, states.FAILURE)
        if self._hand_over(attempt, Args(*args, **kwargs), payload):
            stopped = Stopped("it was left to another worker")
            return stopped, compat.trace_result(NotNeeded(), states.IGNORED)
        if task.name == self._request["task"]:
            args, kwargs = message_format.with_additions(self._message, args, kwargs)
        current_attempt.set(attempt)
        current_context.set(NodeContext(attempt))
        current_scope.set(None)
        request = self._requests.make(attempt, args, kwargs)
        try:
            result = self._tracer_of(task)(attempt.task_id, args, kwargs, request)
        except Exception as error:
            logger.exception("A hook of task %s raised.", task.name)
            result = compat.trace_result(error, states.FAILURE)
        return execution.conclude(attempt, compat.error_in(result)), result

    def _read(self, rule: Rule[Any]) -> Any:
        """Reads in a session of its own, since a session keeps all that it has read."""
        return Session(self._session.scheduler, endless_retries).commit(rule)

    def _hand_over(self, attempt: Attempt, arguments: Args[...], payload: str) -> bool:
        """Leaves the node to another worker if its arguments suit another version of the task."""
        if (signature := self._registry.signature(attempt.task.name)) is None:
            return False
        try:
            signature.check(arguments)
        except InvalidInputError:
            is_expected = signature.is_for_more_parameters(payload)
            return bool(attempt.commit(partial(attempts.hand_over, is_expected=is_expected)))
        return False


def _death(error: BaseException) -> Outcome | None:
    origin = type(error).__module__.partition(".")[0]
    if origin == "greenlet":
        # It was terminated, and the revoke is reported.
        return None
    if origin == "gevent":
        return TimedOut(Failure("the task ran past its time limit", "TimeLimitExceeded"))
    return Lost(f"the task's body left with {error!r}")
