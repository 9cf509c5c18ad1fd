"""A running node: its timeout, and what follows from each way in which an attempt can end.

A worker calls `report` with the outcome of a body. The node's timer calls `reconcile`, which ends
the attempt if its time is up or its worker is lost. Both lead to `end`, and `_after_failure`
decides whether the node is retried.
"""

from collections.abc import Iterable, Sequence

from celery_tsumugi.engine.canvas import containers, endings, failures, links, plans
from celery_tsumugi.engine.children import parents, staging
from celery_tsumugi.engine.cluster import holders, routing
from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import places
from celery_tsumugi.engine.nodes import assignments, deadlines, history, redo, sleeps, transitions
from celery_tsumugi.engine.runs import lifecycle, restarts
from celery_tsumugi.engine.world import Confidence
from celery_tsumugi.model import keys, node_ids
from celery_tsumugi.model.canvas import Piece
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Job
from celery_tsumugi.model.node_fields import Fault
from celery_tsumugi.model.options import BY_FUNCTION, Backoff, Options
from celery_tsumugi.model.outcomes import (
    Backend,
    Ignored,
    Lost,
    Outcome,
    Raised,
    Requeued,
    Retried,
    Stopped,
    Succeeded,
    Suspended,
    TimedOut,
)
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.states import NodeState

TIMED_OUT = "the attempt timed out: it ran past its `timeout` with no heartbeat"

_CLEAN_UP_TIMEOUTS = 10
_HISTORY_WORDS = {
    Raised: "failed",
    TimedOut: "timed out",
    Retried: "retried",
    Requeued: "retried",
    Lost: "lost",
    Stopped: "cancelled",
}


def report(draft: Draft, run_id: str, node_id: str, token: str, outcome: Outcome) -> None:
    """Ends the attempt, unless the token is stale. The worker has checked its `timeout`."""
    if node := holders.held(draft, run_id, node_id, token):
        end(draft, node, outcome)
    elif outcome.backend is not Backend.UNTOUCHED and (
        node := draft.records.locate(run_id, node_id)
    ):
        endings.store_again(draft, node, outcome.backend)


def stage_early(
    draft: Draft, run_id: str, node_id: str, token: str, number: int, chunk: Sequence[Job]
) -> None:
    """Writes some spawned children ahead of the outcome. They count only once it is stored."""
    if node := holders.held(draft, run_id, node_id, token):
        staging.write_chunk(draft, node, node.chunks + number, chunk)


def keep_early(draft: Draft, run_id: str, node_id: str, token: str, piece: Piece) -> None:
    """Does the same for a piece of the plan of a replacement or a link."""
    if node := holders.held(draft, run_id, node_id, token):
        plans.keep(draft, node.run, piece)


def heartbeat(
    draft: Draft, node: NodeRecord, progress: str | None, timeout_at: float | None
) -> None:
    if progress is not None:
        draft.data.put(keys.progress(node.run.id, node.id), progress)
    if timeout_at != node.due:
        transitions.set_due(node, timeout_at)
        reconcile(draft, node)


def reconcile(draft: Draft, node: NodeRecord) -> None:
    grace_until = abort.grace_until if (abort := node.abort) else None
    if abort and abort.terminates and holders.ask_to_terminate(draft, node):
        return
    if grace_until is not None and draft.now >= grace_until:
        end(draft, node, Stopped("it was still running when the grace time had passed"))
        return
    timeout_at = node.due and node.due + draft.world.skipped_since(node.claimed_at)
    if timeout_at is not None and draft.now >= timeout_at:
        if draft.world.confidence >= Confidence.STEADY:
            failure = Failure(TIMED_OUT, "AttemptTimeoutError")
            draft.effects.log(node.run, f"node {node.id!r}", failure)
            end(draft, node, TimedOut(failure))
            return
        timeout_at = holders.next_look(draft)
    if (check_at := holders.held_until(draft, node)) is None:
        end(draft, node, Lost(f"worker {node.worker} was lost while it ran this node"))
    else:
        draft.timers.set(node.ref, check_at, timeout_at, grace_until)


def end(draft: Draft, node: NodeRecord, outcome: Outcome) -> None:
    deadlines.check(draft, node)
    places.leave_after_attempt(draft, node)
    is_late = node.own_abort and node.deadline_at is not None
    if isinstance(outcome, Succeeded) and node.abort and (outcome.undoable or is_late):
        outcome = Stopped(node.abort.reason)
    endings.note(node, outcome.backend)
    for piece in outcome.pieces:
        plans.keep(draft, node.run, piece)
    if isinstance(outcome, Succeeded):
        _succeed(draft, node, outcome)
    elif isinstance(outcome, Ignored):
        history.archive(draft, node, "ignored", None, draft.now)
        transitions.halt(node)
        transitions.end_work(draft, node, NodeState.SKIPPED, Failure("its task raised Ignore"))
    elif isinstance(outcome, Suspended):
        # It got this far, so earlier losses of its worker were not its fault.
        node.stalls = 0
        sleeps.suspend(draft, node, outcome)
    elif not (isinstance(outcome, Raised) and outcome.input_refused and hand_over(draft, node)):
        failure = (
            Failure(outcome.reason) if isinstance(outcome, Lost | Stopped) else outcome.failure
        )
        word = _HISTORY_WORDS[type(outcome)]
        history.archive(draft, node, word, failure, draft.now)
        if not isinstance(outcome, Stopped):
            details = {"task": node.task, "attempt": node.attempts, "error": failure.text}
            draft.effects.signal(
                "attempt_failed", node.run, node_id=node.id, outcome=word, **details
            )
        _after_failure(draft, node, outcome, failure)
        has_failed = node.pending_state is NodeState.FAILED and not node.abort
        if has_failed and outcome.exception and node.is_shown:
            fault = Fault.HANDLED if outcome.has_called_errbacks else Fault.FAILED
            failures.blame_itself(draft, node, fault, outcome.exception)
    if outcome.links:
        links.start(draft, node, outcome.links)


def _succeed(draft: Draft, node: NodeRecord, outcome: Succeeded) -> None:
    has_room = not outcome.spawned or lifecycle.has_room(draft, node.run, len(outcome.spawned))
    # In a canvas the backend shows its success already, and the abort ends what it has added.
    if not (has_room or node.role):
        end(draft, node, Raised(Failure(lifecycle.too_many_nodes(draft)), recoverable=False))
        return
    if outcome.replacement and node_ids.level(node.id) > containers.MAX_LEVELS:
        end(draft, node, Raised(Failure(containers.TOO_DEEP), recoverable=False))
        return
    if outcome.result != "null":
        draft.data.put(keys.result(node.run.id, node.id), outcome.result)
    else:
        # The guard on the node's record covers it: only a success writes a result.
        draft.data.known[keys.result(node.run.id, node.id)] = None
    if outcome.halts:
        transitions.halt(node)
    if outcome.restart:
        restarts.request(draft, node, outcome.restart)
    children = list(outcome.spawned)
    if outcome.replacement:
        children += containers.replace(draft, node, outcome.replacement, outcome.inserts)
    if children:
        for number, chunk in enumerate(staging.chunks(children)):
            staging.stage(draft, node, chunk, is_written=number < outcome.staged)
        parents.seal(draft, node, len(children))
        deadlines.stop_growth(draft, node)
    transitions.end_work(draft, node, NodeState.COMPLETED)


def _after_failure(draft: Draft, node: NodeRecord, outcome: Outcome, failure: Failure) -> None:
    """Decides whether the node runs again, and when."""
    options = assignments.options_of(draft, node)
    repeatable = options.guarantee == "at-least-once"
    given_up = not repeatable and isinstance(outcome, Lost | TimedOut | Stopped)
    if given_up or (isinstance(outcome, Raised) and not outcome.recoverable):
        transitions.forbid_restart(draft, node.run, node.id)
    if isinstance(outcome, Lost) and repeatable and node.stalls < options.max_stalls:
        node.stalls += 1
        transitions.schedule(draft, node, draft.now)
    elif node.undoing and isinstance(outcome, TimedOut) and node.failures < _CLEAN_UP_TIMEOUTS:
        # The next pass goes on after the clean-up that timed out.
        node.failures += 1
        transitions.schedule(draft, node, draft.now)
    elif node.undoing or node.abort:
        clean_up_failed = node.undoing and not isinstance(outcome, Stopped)
        if node.undoing:
            redo.note_clean_ups(draft, node)
            node.forget({"has_undo", "undoing"})
        transitions.stop(draft, node, failure.text if clean_up_failed else "")
    elif isinstance(outcome, Lost):
        why = f"it has used its {options.max_stalls} reruns (max_stalls)"
        why = why if repeatable else "it is at-most-once"
        message = (
            f"{outcome.reason}. It is not run again, because {why}; resume the run to do so. "
            "If its work did happen, give its result with resume(complete=...)."
        )
        transitions.fail(draft, node, Failure(message), state=NodeState.STALLED)
    elif isinstance(outcome, Stopped):
        transitions.end_work(draft, node, NodeState.CANCELLED, failure)
    elif isinstance(outcome, Retried):
        node.retries += 1
        assignments.reassign(draft, node, outcome)
        transitions.schedule(draft, node, outcome.due)
    elif isinstance(outcome, Requeued):
        node.is_redelivered = True
        transitions.schedule(draft, node, draft.now)
    else:
        is_retried = has_attempts_left(node, options, outcome)
        node.failures += 1
        if is_retried:
            transitions.schedule(draft, node, _retry_time(draft, node, options))
        elif isinstance(outcome, Raised) and outcome.input_refused:
            transitions.fail(draft, node, failure)
        else:
            transitions.end_work(draft, node, NodeState.FAILED, failure)


def has_attempts_left(node: NodeRecord, options: Options, failed: Outcome) -> bool:
    """For an attempt that has raised or timed out."""
    repeatable = options.guarantee == "at-least-once"
    recoverable = failed.recoverable if isinstance(failed, Raised) else repeatable
    return recoverable and node.failures + 1 < options.max_attempts


def hand_over(draft: Draft, node: NodeRecord, is_expected: bool = False) -> bool:
    """Sends a node again whose arguments this worker refuses, if another may accept them."""
    waited = draft.now - (node.attempt_at or draft.now)
    if node.abort or not routing.other_may_accept(draft, node, waited, is_expected):
        return False
    places.leave_after_attempt(draft, node)
    # As after a sleep, the same attempt goes on.
    transitions.schedule(
        draft, node, draft.now + min(max(waited / 8, 0.2), draft.settings.lease / 2)
    )
    node.note = f"a worker whose version of {node.task!r} takes its arguments"
    return True


def give_back(draft: Draft, claimed: Iterable[NodeRecord]) -> None:
    """Sends nodes again whose process will not report on them. The same attempts go on."""
    for node in each(claimed, lambda c: holders.held(draft, c.run.id, c.id, c.token or "")):
        if node:
            places.leave_after_attempt(draft, node)
            transitions.schedule(draft, node, draft.now)


def _retry_time(draft: Draft, node: NodeRecord, options: Options) -> float | None:
    """Gives None for a backoff function, which `dispatch` has a pool process call."""
    if options.backoff == BY_FUNCTION:
        return None
    if isinstance(options.backoff, dict):
        table: list[float] = options.backoff["table"]
        return draft.now + table[min(node.failures, len(table)) - 1]
    return draft.now + Backoff(*options.backoff).delay(node.failures, draft.chance())
