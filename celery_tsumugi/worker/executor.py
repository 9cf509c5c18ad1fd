"""One message, from its arrival to the last node that it leads to: claim, trace, report."""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from copy import deepcopy
from functools import partial
from typing import Any

from celery import Task, states
from celery.exceptions import Ignore

from celery_tsumugi import compat, telemetry
from celery_tsumugi.body import execution
from celery_tsumugi.body.attempt import Attempt, current_attempt, current_scope
from celery_tsumugi.body.context import NodeContext, current_context
from celery_tsumugi.broker import message_format
from celery_tsumugi.broker.publisher import is_limited
from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import attempts, claims
from celery_tsumugi.engine.nodes.claims import Claim, Claimant
from celery_tsumugi.errors import InvalidInputError, StoreFormatError
from celery_tsumugi.model import keys
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.model.outcomes import Lost, Outcome, Raised, Stopped, Succeeded, TimedOut
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.scheduler.session import log_failure
from celery_tsumugi.worker import supervision, task_events
from celery_tsumugi.worker.advance import attempt_ended
from celery_tsumugi.worker.pool import WORKER_INFO, PoolSession, WorkerInfo
from celery_tsumugi.worker.reports import Report
from celery_tsumugi.worker.scratchpads import RESULT_WAIT, SCRATCHPAD_SIZE, Note, Scratchpad

logger = logging.getLogger("celery_tsumugi")

# After this long, a message stops carrying further nodes, so that other messages get their turn.
_CARRY_SECONDS = 1.0
# A callback that is slow in an outcome's commit is interrupted well within this time.
_TIME_FOR_CALLBACKS = 5 * supervision.CHECK_INTERVAL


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
        self._worker_info = worker_info = WorkerInfo(*request.pop(WORKER_INFO))
        self._entries = entries = message_format.entries(kwargs)
        self._pending = deque(entries)
        self._message = kwargs
        holder = Holder(worker_info.boot, entries[0].dispatch_id, os.getpid())
        self._claimant = Claimant(
            holder, request.get("hostname") or "", not message_format.has_additions(kwargs)
        )
        self._scratchpad = scratchpad
        self._session = PoolSession(runtime, worker_info, scratchpad)
        self._ends_at = time.monotonic() + (worker_info.time_limit or math.inf)
        self._carry_until = time.monotonic() + (0 if worker_info.limited else _CARRY_SECONDS)
        self._first_result: Any = None

    def run(self) -> Any:
        """Gives what Celery's tracer would."""
        try:
            self._work()
        except StoreFormatError as error:
            # A keeper that can read it will find it unclaimed, and send it again.
            log_failure(f"run {self._entries[0].run_id!r}", error)
        # Not if the process is dying: then the main process needs the note.
        if self._scratchpad:
            self._scratchpad.wipe()
        return self._first_result or _ignored()

    def _work(self) -> None:
        node = None
        while node or (self._pending and (self._first_result is None or self._may_carry())):
            if node is None:
                self._session.stakes = {}
                with self._claiming_callbacks():
                    answer = self._session.commit(partial(self._claim_pending, self._claimant))
                node = self._go_on(answer, carry=False)
            else:
                node = self._execute(node)
        if self._pending:
            self._session.commit(partial(delivery.send_again, entries=self._pending))

    def _may_carry(self) -> bool:
        return time.monotonic() < self._carry_until

    def _claim_pending(self, claimant: Claimant, draft: Draft) -> tuple[Claim, bool]:
        """Also tells whether the first pending entry is dealt with."""
        claim = claims.claim(draft, self._pending[0], claimant)
        return claim, not claim.displaced

    def _claim_next(self, carry: bool, draft: Draft) -> tuple[Claim, bool]:
        # A claimed node's timeout is running, so it must not wait for callbacks.
        if not carry or draft.calls.claims:
            return Claim(None), False
        claimant = self._claimant._replace(lag=self._session.scheduler.estimated_now() - draft.now)
        if self._pending:
            return self._claim_pending(claimant, draft)
        return Claim(claims.claim_inline(draft, claimant, self._may_inline)), False

    def _may_inline(self, name: str, queue: str) -> bool:
        task, worker_info = self._tasks.get(name), self._worker_info
        if task is None or queue not in worker_info.queues:
            return False
        return not is_limited(task) and name not in worker_info.newly_limited

    def _go_on(self, answer: tuple[Claim, bool] | None, *, carry: bool) -> NodeRecord | None:
        """Does what a commit has left to do, and gives the node to run next."""
        claim, dealt_with = answer or (Claim(None), False)
        if dealt_with:
            self._pending.popleft()
        session, node = self._session, claim.node
        if node is None:
            # A join, or the successor of a fan-out, is decided only now.
            carry = carry and not self._pending
            with self._claiming_callbacks():
                node = session.follow_up(lambda draft: self._claim_next(carry, draft)[0].node)
        if node:
            session.follow_up()
        return node

    @contextmanager
    def _claiming_callbacks(self) -> Iterator[None]:
        """Between bodies only, and not under a time limit, which would cut the callbacks short."""
        world = self._session.world
        world.holder = None if self._worker_info.time_limit else self._claimant.holder
        try:
            yield
        finally:
            world.holder = world.trusted_run = None

    def _execute(self, node: NodeRecord) -> NodeRecord | None:
        """Gives the next node, if the outcome's commit has claimed one."""
        task_id = self._task_id
        if self._first_result is not None:
            # The last part of a UUID is random, as a token is. Making a new one is slow.
            task_id = task_id[:-12] + (node.token or "")[-12:]
        attempt = Attempt(self._registry, self._session, node, self._tasks[node.task], task_id)
        # The main process knows only of the message's first node.
        narrate = self._worker_info.events and self._first_result is not None
        if self._scratchpad and node.ref[1:] != self._entries[0][:2]:
            self._scratchpad.write(Note(node.ref.name, task_id))
        try:
            if narrate:
                task_events.started(attempt, self._claimant.hostname)
            outcome, result = copy_context().run(self._trace, attempt)
        except BaseException as error:
            # In a pool's own process, the main process reports it, and knows the cause better.
            if os.getpid() == self._worker_info.pid and (
                outcome_now := attempt.outcome or _death(error)
            ):
                self._report(attempt, outcome_now, carry=False)
            raise
        self._first_result = self._first_result or result
        if narrate:
            task_events.ended(attempt, self._claimant.hostname, outcome)
        if metrics := telemetry.metrics():
            claimed_at = node.claimed_at or 0
            metrics.time(
                node.run.flow, node.task, claimed_at - self._sent_at(node), attempt.now - claimed_at
            )
        return self._report(attempt, outcome, carry=self._may_carry())

    def _sent_at(self, node: NodeRecord) -> float:
        """A node that this message only carried counts as not having waited."""
        own = (e for e in self._entries if (e.run_id, e.node_id) == (node.run.id, node.id))
        sent_at = next((NodeRecord.unpack(entry.node_record).sent_at for entry in own), None)
        return sent_at or node.claimed_at or 0

    def _report(self, attempt: Attempt, outcome: Outcome, *, carry: bool) -> NodeRecord | None:
        report = Report(attempt, outcome, partial(self._claim_next, carry))
        # Threads that the body left behind may still be using the session.
        with attempt.lock, self._claiming_callbacks():
            attempt.lost, node, waited = True, attempt.node, self._session.callback_seconds
            source = f"{node.run.flow}|{node.declared.id if node.declared else ''}"
            if (
                self._deposit(attempt, outcome, source)
                and source not in supervision.before_slow_callbacks
            ):
                self._session.world.trusted_run = node.run.id
                self._session.stakes = {node.ref: attempt.token}
            attempt_ended.send(sender=None, report=report)
            if self._session.callback_seconds - waited > RESULT_WAIT:
                supervision.before_slow_callbacks.add(source)
        if report.error:
            raise report.error
        if self._scratchpad:
            self._scratchpad.wipe()
        return self._go_on(report.answer, carry=carry)

    def _deposit(self, attempt: Attempt, outcome: Outcome, source: str) -> bool:
        """Leaves a result with the main process. Tells whether callbacks may delay it now."""
        if not self._scratchpad or not isinstance(outcome, Succeeded) or outcome.spawned:
            return False
        now = time.monotonic()
        claim = attempt.node.ref, attempt.token
        parts = (
            attempt.task_id,
            [claim],
            attempt.token,
            outcome.result,
            outcome.undoable,
            now,
            source,
        )
        fits = len(outcome.result) < SCRATCHPAD_SIZE
        is_safe = fits and self._scratchpad.write(Note(attempt.node.ref.name, *parts))
        return is_safe and attempt.timeout_at is None and now + _TIME_FOR_CALLBACKS < self._ends_at

    def _trace(self, attempt: Attempt) -> tuple[Outcome, Any]:
        node, task = attempt.node, attempt.task
        payload = self._session.view(
            lambda draft: draft.data.peek(keys.payload(node.run.id, node.id))
        )
        try:
            args, kwargs = self._registry.arguments(task.name, payload)
        except Exception as error:
            return Raised(Failure.of(error), recoverable=False, input_refused=True), _failed(error)
        if self._hands_on(attempt, Args(*args, **kwargs), payload):
            return Stopped("it was left to another worker"), _ignored()
        if task.name == self._request["task"]:
            args, kwargs = message_format.with_additions(self._message, args, kwargs)
        current_attempt.set(attempt)
        current_context.set(NodeContext(attempt))
        current_scope.set(None)
        request = self._request_for(attempt, args, kwargs)
        try:
            result = self._tracer_of(task)(attempt.task_id, args, kwargs, request)
        except Exception as error:
            logger.exception("A hook of task %s raised.", task.name)
            return attempt.outcome or execution.outcome_of(attempt, error), _failed(error)
        # With no outcome, the body was not reached: `before_start` has raised.
        return attempt.outcome or execution.outcome_of(attempt, _error_in(result)), result

    def _hands_on(self, attempt: Attempt, arguments: Args[...], payload: str) -> bool:
        """During a deploy, the arguments may be meant for another version of the task."""
        if (signature := self._registry.signature(attempt.task.name)) is None:
            return False
        try:
            signature.check(arguments)
        except InvalidInputError:
            is_expected = signature.is_for_more_parameters(payload)
            return bool(attempt.commit(partial(attempts.hand_over, is_expected=is_expected)))
        return False

    def _request_for(self, attempt: Attempt, args: Any, kwargs: Any) -> dict[str, Any]:
        node, first = attempt.node, self._entries[0]
        request = dict(
            self._request, id=attempt.task_id, retries=node.retries, args=args, kwargs=kwargs
        )
        if (node.run.id, node.id) != (first.run_id, first.node_id):
            if node.run.id != first.run_id:
                for name in RunRecord.unpack(first.run_record).headers or ():
                    request.pop(name, None)
                request |= deepcopy(dict(node.run.headers or {}))
            request |= {"task": node.task, "shadow": None, "argsrepr": None, "kwargsrepr": None}
            request |= {"correlation_id": attempt.task_id}
            own_queue = NodeRecord.unpack(first.node_record).queue
            if (node.task, node.queue) != (self._request["task"], own_queue):
                request["delivery_info"] = {"exchange": "", "routing_key": node.queue}
        return request


def _error_in(result: Any) -> BaseException:
    return compat.error_in(result) or InvalidInputError("Celery's tracer did not call the task")


def _death(error: BaseException) -> Outcome | None:
    origin = type(error).__module__.partition(".")[0]
    if origin == "greenlet":
        # It was terminated, and the revoke is reported.
        return None
    if origin == "gevent":
        return TimedOut(Failure("the task ran past its time limit", "TimeLimitExceeded"))
    return Lost(f"the task's body left with {error!r}")


def _ignored() -> Any:
    return compat.trace_result(Ignore(), states.IGNORED)


def _failed(error: Exception) -> Any:
    return compat.trace_result(error, states.FAILURE)
