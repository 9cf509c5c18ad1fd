"""Runs one message in a process of the pool. `Delivery.run` lists the stages.

No body starts before its node is claimed in the store. The commit of its outcome may claim the next
node, which the process then *carries* without the broker: one that the commit has made ready, or
the next of the message's batch. `turns` says which, and for how long.
"""

import os
import time
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from celery import Task, states

from celery_tsumugi import compat, telemetry
from celery_tsumugi.body.attempt import Attempt
from celery_tsumugi.body.execution import NotNeeded
from celery_tsumugi.broker import isolation, local_messages, message_format
from celery_tsumugi.engine.cluster import delivery, messages
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import attempts, claims
from celery_tsumugi.engine.nodes.claims import Claim, Claimant
from celery_tsumugi.errors import StoreFormatError
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.messages import Entry, Kept
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.model.outcomes import Backend, Lost, Outcome, Succeeded, TimedOut
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.scheduler.session import log_failure
from celery_tsumugi.worker import announcing, observing, recycling, totals, tracing, turns
from celery_tsumugi.worker.advance import attempt_ended
from celery_tsumugi.worker.announcing import AlreadyReported
from celery_tsumugi.worker.pool import (
    CHECK_INTERVAL,
    WORKER_INFO,
    PoolSession,
    WorkerInfo,
    before_slow_callbacks,
)
from celery_tsumugi.worker.reports import Report
from celery_tsumugi.worker.scratchpads import RESULT_WAIT, SCRATCHPAD_SIZE, Note, Scratchpad
from celery_tsumugi.worker.tracing import Traced, TracerOf
from celery_tsumugi.worker.turns import Turn
from celery_tsumugi.worker.workloads import Workload

A = TypeVar("A")
T = TypeVar("T")

# A callback that is slow in an outcome's commit is interrupted within this time.
_TIME_FOR_CALLBACKS = 1.8 * CHECK_INTERVAL


class Delivery:
    def __init__(
        self,
        runtime: Runtime,
        tracer_of: TracerOf,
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
        worker = WorkerInfo(*request.pop(WORKER_INFO))
        if scratchpad is None:
            # The main process would know nothing of further nodes.
            worker = worker._replace(may_carry=False, is_automatic=False)
        self._worker, self._task = worker, task
        self._message = Kept(kwargs, request, "")
        self._work = Workload(message_format.entries(kwargs), scratchpad)
        self._turn = Turn(runtime.scheduler, worker, task)
        holder = Holder(worker.boot, self._work.hand.dispatch_id, os.getpid())
        may_swap = not message_format.has_additions(kwargs)
        hostname = request.get("hostname") or ""
        self._claimant = Claimant(holder, hostname, may_swap, accepts=self._turn.accepts)
        self._scratchpad, self._metrics = scratchpad, telemetry.metrics()
        self._session = PoolSession(runtime, worker, scratchpad)
        self._session.has_time = partial(self._turn.may_send, self._work)
        # Commits may claim callbacks, unless the message's time limit would cut those short.
        self._callback_holder = None if worker.time_limit else holder
        # How the message's own node has ended.
        self._own: tuple[Attempt, Traced] | None = None
        # Set once this process has announced the end of the message's task.
        self._own_end: AlreadyReported | None = None

    def run(self) -> Any:
        """Returns what Celery's tracer would."""
        try:
            node = self._claim(self._task_id)
            while node or (self._work.unclaimed and self._turn.goes_on()):
                if node is None:
                    node = self._claim(None)
                elif begun := self._begin(node):
                    node = self._report(begun[0], self._execute(*begun))
                else:
                    self._work.put_back(node)
                    break
            self._leave()
        except StoreFormatError as error:
            # A keeper that can read it will find it unclaimed, and send it again.
            log_failure(f"run {self._work.entries[0].run_id!r}", error)
        finally:
            isolation.continue_with(None)
        if self._scratchpad:
            self._scratchpad.note.wipe()
            self._scratchpad.hand.wipe()
        # A node that has given way and was sent again will end under the same task id.
        if self._own_end or (self._work.hand.is_carried and self._work.holds_own):
            return compat.trace_result(self._own_end or AlreadyReported(), states.IGNORED)
        if self._own is None:
            return compat.trace_result(NotNeeded(), states.IGNORED)
        return self._own[1].result

    def _claim(self, task_id: str | None) -> NodeRecord | None:
        """``task_id`` is given for the message's own entry."""
        self._session.active_claims = {}
        claimant = self._claimant
        if task_id is not None:
            claimant = claimant._replace(task_id=task_id, accepts=turns.is_unrevoked)
        claim = self._with_callbacks(self._session.commit, partial(self._claim_entry, claimant))
        if not (claim.node or claim.settled):
            self._turn.end()
        return self._follow_up(claim, carry=False)

    def _begin(self, node: NodeRecord) -> tuple[Attempt, Kept] | None:
        """Gives the attempt and its message, unless the node must go through the broker."""
        work, payload = self._work, tracing.payload_of(self._session, node)
        is_own = work.is_own(node)
        if (message := self._message if is_own else self._make_message(node, payload)) is None:
            return None
        if self._worker.events and self._own and not self._own_end:
            # Celery would tell of its end only when the turn is over.
            self._announce_end(*self._own)
        if not work.has_message(node) and (counts := totals.by_boot.get(self._worker.boot)):
            counts.count(node.task, message.name)
        task_id = self._task_id if is_own and not node.role else node.task_id
        if not work.begin(node, task_id, message, is_own=is_own):
            # The main process could not tell what to terminate, or whom to blame for a death.
            self._turn.end()
        attempt = Attempt(self._registry, self._session, node, self._tasks[node.task], task_id)
        attempt.payload = payload
        return attempt, message

    def _execute(self, attempt: Attempt, message: Kept) -> Outcome:
        # Celery sends the events of the message's own node.
        is_carried = self._work.hand.is_carried
        sends_events = self._worker.events and is_carried
        elapsed, hostname = self._session.scheduler.elapsed, self._claimant.hostname
        body_began = self._scratchpad.body_began if self._scratchpad else [0.0]
        isolation.continue_with(None)
        try:
            # From here on it can be terminated.
            began = body_began[0] = elapsed()
            if is_carried:
                announcing.announce_start(hostname, attempt, message, events=sends_events)
            traced = copy_context().run(tracing.trace, self._tracer_of, attempt, message)
        except BaseException as error:
            # In a pool's own process, the main process reports it, and knows the cause better.
            if os.getpid() == self._worker.pid and (last := attempt.outcome or _death(error)):
                self._turn.end()
                self._report(attempt, last)
                self._leave()
            raise
        body_began[0] = 0
        self._turn.note(attempt.node, elapsed() - began, others_wait=bool(self._work.unclaimed))
        isolation.continue_with(attempt.node.run.id if attempt.entered else None)
        if not is_carried:
            self._own = attempt, traced
        if sends_events or announcing.must_announce_rejection(
            attempt, traced, is_carried=is_carried
        ):
            self._announce_end(attempt, traced)
        if metrics := self._metrics:
            waited, ran = observing.durations(attempt, self._work.entries)
            metrics.time(attempt.node.run.flow, attempt.node.task, waited, ran)
        return traced.outcome

    def _report(self, attempt: Attempt, outcome: Outcome) -> NodeRecord | None:
        """Stores the outcome. Returns the next node, if that commit or a follow-up claims one."""
        work, carry = self._work, self._turn.goes_on()
        # Threads that the body left behind may still be using the session.
        with attempt.lock:
            attempt.lost = True
        if carry and work.hold_back(attempt.node, outcome):
            return work.take_in(None)
        claim_next = partial(self._claim_next, carry and not work.claimed, None)
        report, work.succeeded = Report(attempt, outcome, claim_next, work.succeeded), []
        self._with_callbacks(self._store, report)
        return None if work.claimed and not carry else self._follow_up(report.answer, carry=carry)

    def _store(self, report: Report) -> None:
        session, node = self._session, report.attempt.node
        definition = f"{node.run.flow}|{node.declared.id if node.declared else ''}"
        if self._save_result(report.attempt, report.outcome, definition):
            session.world.trusted_run = node.run.id
            session.active_claims = {node.ref: report.attempt.token}
        waited = session.callback_seconds
        attempt_ended.send(sender=Delivery, report=report)
        if session.callback_seconds - waited > RESULT_WAIT:
            before_slow_callbacks.add(definition)
        if report.error:
            raise report.error
        if self._scratchpad:
            self._scratchpad.note.wipe()

    def _follow_up(self, claim: Claim | None, *, carry: bool) -> NodeRecord | None:
        """Does what a commit has left to do, and returns the node to run next."""
        node = self._work.take_in(claim)
        if node is None and self._session.follow_ups:
            # A join, or the successor of a fan-out, is decided only now.
            last = claim.settled[0] if claim and claim.settled else None
            claim_inline = partial(self._claim_next, carry and not self._work.unclaimed, last)
            node = self._work.take_in(self._with_callbacks(self._session.follow_up, claim_inline))
        self._session.follow_up()
        return node

    def _leave(self) -> None:
        """Sends what this process holds and will not run."""
        work, are_short = self._work, not self._turn.has_met_slow_body
        # If one body uses a process up, each of the rest needs a process of its own.
        is_used_up = recycling.is_process_used_up() and not work.hand.is_carried
        may_share = self._turn.can_carry(self._task.name) and not is_used_up

        def rule(draft: Draft) -> None:
            for node, outcome in work.succeeded:
                attempts.report(draft, node.run.id, node.id, node.token or "", outcome)
            attempts.give_back(draft, work.claimed)
            draft.effects.made.update(work.made)
            delivery.hand_back(draft, work.unclaimed, are_short=are_short, may_share=may_share)

        if work.claimed or work.unclaimed:
            self._session.commit(rule)
            self._session.follow_up()

    # The rest serves the stages above.

    def _claim_next(self, carry: bool, last: Entry | None, draft: Draft) -> Claim | None:
        """Claims a node that this draft has made ready, or else the next one that is waiting here.

        The ``last`` entry comes first, if its own claim had to wait for callbacks.
        """
        # Callbacks may have taken the rest of the turn.
        work, carry = self._work, carry and self._turn.goes_on()
        # A claimed node's timeout is running, so it must not wait for callbacks.
        if draft.calls.claims or not (carry or last):
            return None
        claimant = self._claimant
        if draft.calls.answers:
            claimant = claimant._replace(lag=self._session.scheduler.estimated_now() - draft.now)
        if last and (node := claims.claim_after_options(draft, last, claimant)):
            return work.announce(Claim(node))
        if not carry:
            return None
        if outbox := draft.effects.outbox:
            if self._turn.may_hang(outbox.values()):
                return None
            choose = partial(self._turn.choose, others_wait=bool(work.unclaimed))
            if claim := claims.claim_inline(draft, claimant, choose):
                return work.announce(claim)
        return self._claim_entry(claimant, draft) if work.unclaimed else None

    def _claim_entry(self, claimant: Claimant, draft: Draft) -> Claim:
        unclaimed = self._work.unclaimed
        claim = claims.claim(draft, unclaimed[0], claimant)
        if claim.node and claim.node.is_batched and len(unclaimed) > 1:
            following = islice(unclaimed, 1, 1 + self._turn.room_for(claim.node.task))
            claim = claims.claim_along(draft, claim, following, claimant)
        return self._work.announce(claim)

    def _make_message(self, node: NodeRecord, payload: str) -> Kept | None:
        """Has the task's ``apply_async`` make the message that the node would have had."""
        scheduler, work, turn = self._session.scheduler, self._work, self._turn
        message = messages.for_node(scheduler.definitions, node, payload)
        if (kept := scheduler.publisher.keep(message)) is None:
            return None
        local_messages.add_delivery(kept.request, self._message.request, node.token or "")
        # A more urgent node uses the message of its like, which has passed Celery's limits.
        fits = work.has_given_way or turn.admits(node, kept, has_travelled=work.is_of_message(node))
        if fits and turn.may_start(node, message.task_id):
            return kept
        work.made[node.ref] = kept.call
        return None

    def _announce_end(self, attempt: Attempt, traced: Traced) -> None:
        hostname, events = self._claimant.hostname, self._worker.events
        end = announcing.announce_end(hostname, attempt, traced, events=events)
        if self._work.was_sent_for(attempt.node):
            self._own_end = end

    def _with_callbacks(self, commit: Callable[[A], T], argument: A) -> T:
        """Makes a commit that may claim callbacks."""
        world = self._session.world
        world.holder = self._callback_holder
        try:
            return commit(argument)
        finally:
            world.holder = world.trusted_run = None

    def _save_result(self, attempt: Attempt, outcome: Outcome, definition: str) -> bool:
        """Leaves a result with the main process. Tells whether callbacks may delay its commit."""
        scratchpad = self._scratchpad
        if not (scratchpad and scratchpad.is_shared and isinstance(outcome, Succeeded)):
            return False
        has_more = outcome.spawned or outcome.pieces or outcome.halts or outcome.restart
        if has_more or outcome.backend is Backend.BEHIND:
            return False
        ref, token = attempt.node.ref, attempt.token
        saved = token, outcome.result, outcome.undoable, time.monotonic(), definition
        note = Note(ref.name, [(tuple(ref), token)], *saved)
        is_safe = len(outcome.result) < SCRATCHPAD_SIZE and scratchpad.note.write(note)
        has_time = attempt.timeout_at is None and self._turn.time_left() > _TIME_FOR_CALLBACKS
        return is_safe and has_time and definition not in before_slow_callbacks


def _death(error: BaseException) -> Outcome | None:
    origin = type(error).__module__.partition(".")[0]
    if origin == "greenlet":
        # It was terminated, and the revoke is reported.
        return None
    if origin == "gevent":
        return TimedOut(Failure("the task ran past its time limit", "TimeLimitExceeded"))
    return Lost(f"the task's body left with {error!r}")
