"""The last stage of a task whose state Celery's result backend must show.

Celery's tracer stores how a body has ended. Any other end, such as a lost worker, a cancel or a
step that is never reached, is ours to store. The node waits here until that is done, and then
fires the errbacks that Celery has not. So they, and `Run.wait`, find the state in the backend.

A task that is reopened while the backend shows its failure also waits here, until that is gone.
"""

from collections.abc import Sequence

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.canvas import containers, failures, links, stale, values
from celery_tsumugi.engine.cluster import messages
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import results, transitions
from celery_tsumugi.model import keys
from celery_tsumugi.model.args import Args, encode_payload
from celery_tsumugi.model.canvas import (
    ERRBACKS,
    NOT_REGISTERED,
    REPLACEMENT,
    FinalState,
    StaleStates,
)
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Job
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.node_fields import Blame, Fault
from celery_tsumugi.model.outcomes import Backend
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.states import NodeState

# Half a lease apart. A backend that stays away must not keep the run from ending.
_TRIES = 40
# Names the write that forgets a failure, so that a late answer cannot pass for that of an end.
_FAILURE = "failure"


def note(node: NodeRecord, backend: Backend) -> None:
    """Notes what an attempt has left in the backend."""
    if backend is not Backend.UNTOUCHED or node.is_stored:
        node.has_state = node.has_state or backend is Backend.BEHIND
        node.is_stored = backend is Backend.FINAL


def reconcile(draft: Draft, node: NodeRecord) -> None:
    state = node.pending_state or NodeState.FAILED
    if state is not NodeState.COMPLETED and node.blame is None:
        failures.blame_itself(draft, node, _fault(node, state), _exception(node))
    if node.owes_state and node.store_tries < _TRIES:
        # A task that has succeeded shows so, whatever has become of its children.
        blame = None if node.work_done else node.blame
        draft.effects.backend_writes[node.ref] = final_state(draft, node, blame)
        draft.timers.set(node.ref, draft.now + draft.settings.lease / 2)
        node.store_tries += 1
        node.note = "its state to be stored in Celery's result backend"
        return
    if node.owes_state:
        failure = Failure("its state could not be stored in Celery's result backend")
        draft.effects.log(node.run, f"node {node.id!r}", failure)
    if node.blame and not node.work_done:
        _fire_errbacks(draft, node, node.blame)
        stale.note_failure(draft, node)
    has_inserted = node.is_replaced and node.has_state
    if has_inserted and draft.records.peek(node.run, node.child_id(REPLACEMENT)):
        containers.point_to_replacement(draft, node)
    transitions.finish(draft, node, state, node.error)


def forget_failure(draft: Draft, node: NodeRecord) -> None:
    if node.store_tries >= _TRIES:
        failure = Failure("Celery's result backend could not forget its earlier failure")
        draft.effects.log(node.run, f"node {node.id!r}", failure)
        _go_on(draft, node)
        return
    ref = node.ref._replace(kind=_FAILURE)
    draft.effects.backend_writes[ref] = StaleStates(ref, [results.task_id_of(draft, node)], False)
    draft.timers.set(node.ref, draft.now + draft.settings.lease / 2)
    node.store_tries += 1
    node.note = "Celery's result backend to forget its earlier failure"


def _go_on(draft: Draft, node: NodeRecord) -> None:
    node.forget({"shows_failure", "store_tries", "note"})
    # Its result must end again, even if the next attempt stores no state for itself.
    node.has_state = not node.role
    draft.timers.wake(node.ref)


def store_again(draft: Draft, node: NodeRecord, left: Backend) -> None:
    """An attempt that was given up may have stored a state over the node's last one.

    A final state is taken back only after a cancel. Elsewhere a resume may have made it true.
    """
    is_cancelled = node.run.abort is not None and node.run.abort.state == NodeState.CANCELLED
    is_over = node.finished or node.is_ending
    if node.blame and is_over and not node.work_done and (left is Backend.BEHIND or is_cancelled):
        final = final_state(draft, node, node.blame)
        draft.effects.backend_writes[node.ref] = final._replace(ousts_success=is_cancelled)


def stored(draft: Draft, refs: Sequence[Ref]) -> None:
    """The publisher has written to the backend for these nodes and runs."""
    draft.data.need(keys.node(ref.owner, ref.part) for ref in refs if ref.kind != "run")
    for ref in refs:
        if ref.kind == "run":
            stale.forgotten(draft, ref)
        elif (node := draft.records.locate(ref.owner, ref.part)) is None:
            continue
        elif ref.kind == _FAILURE:
            if node.shows_failure:
                _go_on(draft, node)
        elif node.is_ending:
            node.is_stored = True
            draft.timers.wake(ref)


def _fault(node: NodeRecord, state: NodeState) -> Fault:
    if state is NodeState.STALLED:
        return Fault.LOST
    return Fault.REVOKED if transitions.was_revoked(state, node.error) else Fault.FAILED


def _exception(node: NodeRecord) -> str | None:
    """Celery's exception for an unknown task holds its name, which the later steps do not know."""
    if not (node.error and node.error.type == NOT_REGISTERED):
        return None
    names = {"exc_type": NOT_REGISTERED, "exc_module": "celery.exceptions"}
    return dumps({**names, "exc_message": [node.task]})


def final_state(draft: Draft, node: NodeRecord, blame: Blame | None) -> FinalState:
    run_id = node.run.id
    has_run = node.attempts > 0
    payload = (
        values.whole_payload(draft, node, results.ITEMS_SHOWN)
        if has_run
        else draft.data.peek(keys.payload(run_id, node.id))
    )
    task_id = results.task_id_of(draft, node)
    options = messages.celery_options(draft.definitions, node)
    call = node.task, task_id, options, payload, node.queue
    final = FinalState(node.ref, *call, node.retries, node.worker)
    if blame:
        # Its process may have died, or been killed, between the tracer's SUCCESS and the commit.
        is_cut = blame.fault is Fault.LOST or (has_run and blame.fault is Fault.FAILED)
        cause, is_own = failures.cause_of(draft, run_id, blame), blame.node == node.id
        return final._replace(cause=cause, blame=blame, ousts_success=is_cut and is_own)
    return final._replace(value=results.result_of(draft, node))


def _fire_errbacks(draft: Draft, node: NodeRecord, blame: Blame) -> None:
    """Those of a step that is not reached never fire, but a body's do when its header fails."""
    if (role := node.role) is None:
        return
    if node.upstream_failed:
        source = draft.records.node(node.run, node.source or "")
        fires = role.has_header_errbacks and source.has_failed_members
    else:
        fires = role.has_errbacks and blame.fault in (Fault.FAILED, Fault.LOST)
    if fires:
        arguments: Args[...] = Args(list(blame), node.upstream_failed)
        payload = encode_payload(arguments, ["blame", "of_header"], 2**30, "the errbacks' payload")
        queue = node.queue or draft.settings.scheduler_queue
        # They are as safe to repeat as the canvas's other tasks.
        options = {k: v for k, v in (node.options or {}).items() if k == "guarantee"}
        links.start(draft, node, Job(payload, queue, options, key="errbacks", task=ERRBACKS))
