"""A node whose own work is over, and that releases its children and waits for them.

Each `reconcile` does one bounded piece. It builds a chunk of children, releases or stops a page of
them, or, when all have ended, decides the parent's state.

The *window* bounds how many messages the children have in the broker, so that other runs get their
turn. A child holds a slot until it is claimed or parked; of those that share messages, only every
few do. When half the slots are free, an alarm has the parent release more. Children leave in order,
so one slow queue would hold back the others. If they go to several queues, each queue has a lane as
its window.
"""

import math
from collections.abc import Sequence

from celery_tsumugi.engine.canvas import summaries
from celery_tsumugi.engine.children import failed, staging, tolerance
from celery_tsumugi.engine.cluster import batches
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import places
from celery_tsumugi.engine.nodes import assignments, deadlines, redo, transitions
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Job
from celery_tsumugi.model.records import RELEASE_SCAN, STOP_SCAN, NodeRecord
from celery_tsumugi.model.shape import CONTAINERS, Kind
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.model.transaction import PAGE, Range, Size

MIN_WINDOW = 128
# A batch keeps a process for longer than one child does, so fewer of them may wait.
MIN_BATCHES = 16
# Added to the slots in use when no child is left to release, so that the alarm stays silent.
_NO_MORE_ALARMS = 2**40

# The scans: over new children, over failed ones after a resume, and over all after an abort or
# after one failure too many.
_RELEASE, _RETRY, _STOP, _GIVE_UP = RELEASE_SCAN, "revive", STOP_SCAN, "give up"


def seal(draft: Draft, node: NodeRecord, count: int) -> None:
    """Says that the staged children are all there are, and begins to release them."""
    draft.counters.add(keys.run(node.run.id, "total"), count)
    _start_scan(draft, node, _RELEASE, count)
    node.cursor = node.children - 1


def retry_failed(draft: Draft, node: NodeRecord) -> None:
    """Has a reopened node keep its own result, and run only its failed children again."""
    _start_scan(draft, node, _RETRY, node.children)
    transitions.end_work(draft, node, NodeState.COMPLETED)


def create_child(draft: Draft, parent: NodeRecord, job: Job, detached: bool = False) -> NodeRecord:
    run_id = parent.run.id
    child = NodeRecord(
        index=parent.children,
        own_task=job.task,
        own_kind=job.kind,
        step_generation=parent.step_generation,
        idempotency_salt=parent.idempotency_salt,
    ).place_as_child(parent, job.key or parent.children)
    draft.records.create_node(child)
    assignments.assign(draft, child, job)
    if job.role or detached or parent.is_aside:
        assignments.place_below(parent, child, detached=detached)
        summaries.add_member(draft, child)
    if not parent.children:
        draft.data.insert(keys.owned(run_id), keys.children(run_id, parent.id), 0)
        draft.counters.reset(keys.open_children(run_id, parent.id), 0)
    parent.children += 1
    draft.data.insert(keys.children(run_id, parent.id), child.id, child.index)
    draft.counters.add(keys.count(run_id, NodeState.PENDING), 1)
    draft.counters.add(keys.open_children(run_id, parent.id), not detached)
    return child


def reconcile(draft: Draft, node: NodeRecord) -> None:
    run_id = node.run.id
    if any(
        draft.data.touched(key(run_id, node.id)) for key in (keys.children, keys.failed_children)
    ):
        draft.timers.soon(node.ref)
        return
    draft.timers.set(node.ref)
    # A shorter grace needs another scan.
    stop = node.abort and f"{_STOP} {node.abort.grace_until}"
    if not stop and tolerance.has_given_up(draft, run_id, node.declared):
        stop = _GIVE_UP
    if stop and node.scan == _RETRY and node.holds_canvas:
        # The backend has forgotten their failures, so all are reopened to show the abort.
        _drop_window(draft, node)
    elif stop and node.scan != stop:
        _end_scan(draft, node)
        node.scan, node.cursor = stop, -1
    if node.scan in (_RELEASE, _RETRY):
        _release(draft, node)
    elif node.built < node.chunks:
        _build(draft, node)
        draft.timers.soon(node.ref)
    elif stop and node.cursor < node.children - 1:
        _stop_page(draft, node)
    elif draft.counters.reached_zero(keys.open_children(run_id, node.id), node.ref):
        _close(draft, node)


def _stop_page(draft: Draft, node: NodeRecord) -> None:
    page = draft.data.peek(_page(node, keys.children(node.run.id, node.id), PAGE))
    for child_id, index in page:
        draft.timers.wake(keys.Ref("node", node.run.id, child_id))
        node.cursor = int(index)
    for child in draft.records.nodes(node.run, dict(page)) if node.own_abort else ():
        deadlines.pass_down(node, child)
    draft.timers.soon(node.ref)


def _start_scan(draft: Draft, node: NodeRecord, scan: str, count: int) -> None:
    node.scan, node.cursor = scan, -1
    tolerance.begin(draft, node)
    is_wide = count > MIN_WINDOW and node.kind is not Kind.CHAIN
    if is_wide and not staging.has_several_queues(draft, node):
        node.window = _window(draft)
        draft.counters.reset(keys.window_slots(node.run.id, node.id), -(node.window // 2))


def _window(draft: Draft, *, of_batches: bool = False) -> int:
    # Workers prefetch, so a window smaller than what they hold would leave some idle.
    held = draft.counters.value(keys.CAPACITY, exact=False)
    return max(MIN_BATCHES if of_batches else MIN_WINDOW, 2 * held)


def _per_slot(draft: Draft, batch: int) -> int:
    """How many children share a slot, if ``batch`` of them share a message."""
    return math.ceil(batch * _window(draft, of_batches=True) / _window(draft)) if batch > 1 else 1


def _batch_of(draft: Draft, child: NodeRecord) -> int:
    return batches.size(draft, child, assignments.options_of(draft, child))


def _next_batch(draft: Draft, node: NodeRecord) -> int:
    """Guesses the size of the next children's batches, from the child that was released last."""
    if node.declared and node.declared.batch > 1:
        return node.declared.batch
    is_slow = node.kind is Kind.FAN_OUT and draft.world.batch_sizes(node.task) == (1, 1)
    if node.cursor < 0 or is_slow:
        return 1
    last = draft.data.peek(Range(keys.children(node.run.id, node.id), 1, node.cursor - 1))
    child = draft.records.peek(node.run, last[0][0]) if last else None
    return _batch_of(draft, child) if child else 1


def _end_scan(draft: Draft, node: NodeRecord) -> None:
    _drop_window(draft, node)
    node.scan = None


def _drop_window(draft: Draft, node: NodeRecord) -> None:
    if node.window:
        draft.counters.add(keys.window_slots(node.run.id, node.id), _NO_MORE_ALARMS)
    node.window = 0


def _page(node: NodeRecord, key: str, limit: int) -> Range:
    return Range(key, limit, after=node.cursor)


def _release(draft: Draft, node: NodeRecord) -> None:
    window_slots = keys.window_slots(node.run.id, node.id)
    room = min(PAGE, max(1, staging.MAX_BYTES // (node.largest_payload or 1)))
    page_size = room
    if node.window:
        free = node.window // 2 - draft.counters.value(window_slots, exact=False)
        batch = _next_batch(draft, node)
        page_size = page_size // batch * batch or page_size
        room = max(0, min(page_size, math.ceil(free * _per_slot(draft, batch) / batch) * batch))
    chosen, exhausted = (_failed_page if node.scan == _RETRY else _new_page)(draft, node, room)
    for child in chosen:
        node.cursor = max(node.cursor, child.index)
        draft.timers.wake(child.ref)
    if node.window:
        draft.counters.add(window_slots, _take_window_slots(draft, node, chosen), alarm=node.ref)
    elif _has_windows_by_queue(draft, node):
        size = _window(draft) * _per_slot(draft, node.declared.batch if node.declared else 1)
        for child in chosen:
            places.join_window(child, node, size)
    if exhausted:
        _end_scan(draft, node)
        # New children may all have finished, or there may have been none to retry.
        open_children = keys.open_children(node.run.id, node.id)
        if node.abort or draft.counters.reached_zero(open_children, node.ref):
            draft.timers.wake(node.ref)
    elif node.built < node.chunks or len(chosen) == page_size or not node.window:
        draft.timers.soon(node.ref)


def _has_windows_by_queue(draft: Draft, node: NodeRecord) -> bool:
    is_wide = (node.chunks > 1 or node.children > MIN_WINDOW) and node.kind is not Kind.CHAIN
    return is_wide and staging.has_several_queues(draft, node)


def _take_window_slots(draft: Draft, node: NodeRecord, chosen: Sequence[NodeRecord]) -> int:
    """Gives the number of window slots taken."""
    by_task: dict[str, list[NodeRecord]] = {}
    for child in chosen:
        by_task.setdefault(child.task, []).append(child)
    firsts = [
        child
        for alike in by_task.values()
        for child in alike[:: _per_slot(draft, _batch_of(draft, alike[0]))]
    ]
    for child in firsts:
        places.take_window_slot(child, (node.run.id, node.id))
    return len(firsts)


def _new_page(draft: Draft, node: NodeRecord, room: int) -> tuple[list[NodeRecord], bool]:
    chosen = []
    if room and node.cursor < node.children - 1:
        page = draft.data.peek(_page(node, keys.children(node.run.id, node.id), room))
        child_ids = [child_id for child_id, _ in page]
        cells = keys.node, keys.payload
        draft.data.need(cell(node.run.id, child_id) for child_id in child_ids for cell in cells)
        chosen = draft.records.nodes(node.run, child_ids)
    if node.built < node.chunks:
        caught_up = node.cursor + len(chosen) == node.children - 1
        built = _build(draft, node)
        chosen += built[: room - len(chosen)] if caught_up else []
    return chosen, node.built == node.chunks and node.cursor + len(chosen) == node.children - 1


def _failed_page(draft: Draft, node: NodeRecord, room: int) -> tuple[list[NodeRecord], bool]:
    # The steps that a canvas has not reached are in no set, but go on too.
    key = keys.children if node.kind in CONTAINERS else keys.failed_children
    page = draft.data.peek(_page(node, key(node.run.id, node.id), room + 1))
    seen = draft.records.nodes(node.run, (child_id for child_id, _ in page[:room]))
    chosen = [child for child in seen if child.is_broken]
    node.cursor = seen[-1].index if seen else node.cursor
    for child in chosen:
        failed.remove(draft, child, node.id)
        transitions.reopen(draft, child)
        deadlines.pass_down(node, child)
        if node.redo_failed:
            redo.start_over(draft, child, new_keys=True)
    draft.counters.add(keys.open_children(node.run.id, node.id), len(chosen))
    return chosen, len(page) <= room


def _build(draft: Draft, node: NodeRecord) -> list[NodeRecord]:
    return [create_child(draft, node, job) for job in staging.take_chunk(draft, node)]


def _close(draft: Draft, node: NodeRecord) -> None:
    state, error = node.pending_state or NodeState.COMPLETED, node.error
    failed_set = keys.failed_children(node.run.id, node.id)
    is_fan_out = node.kind is Kind.FAN_OUT
    if node.work_done and node.holds_canvas:
        first_failed = Range(failed_set, 1)
        draft.data.need((Size(failed_set), first_failed, *summaries.reads(node)))
        ids = dict(draft.data.peek(first_failed)) if draft.data.size(failed_set) else {}
        state, error = summaries.conclude(draft, node, *draft.records.nodes(node.run, ids))
        transitions.finish_or_undo(draft, node, state, error)
        return
    if is_fan_out:
        draft.data.need((Size(failed_set), skipped := keys.halted(node.run.id, node.id)))
        node.skipped_children = draft.counters.value(skipped)
    broken = draft.data.size(failed_set)
    node.failed_children = broken if is_fan_out else 0
    tolerated = node.declared.max_failures if is_fan_out and node.declared else 0
    if state is NodeState.COMPLETED and broken:
        if abort := node.abort:
            state, error = abort.state, Failure(abort.reason)
        elif tolerated is not None and broken > tolerated:
            state, error = NodeState.FAILED, _failure_of_children(draft, node, broken, tolerated)
    transitions.finish_or_undo(draft, node, state, error)


def _failure_of_children(draft: Draft, node: NodeRecord, broken: int, tolerated: int) -> Failure:
    """Blames a cancelled child only if none has failed."""
    run = node.run
    of_any_kind = Range(keys.failed_children(run.id, node.id), 1, -1)
    ids = failed.page(draft, run.id, node.id, -1, 1) or list(dict(draft.data.peek(of_any_kind)))
    first = draft.records.node(run, ids[0])
    cause = first.error or Failure(first.state)
    if node.kind is Kind.FAN_OUT:
        counts = failed.split(draft, node, broken)
        context = f"{counts.failed} of {node.children} children failed, "
        context += f"{counts.cancelled} cancelled, " if counts.cancelled else ""
        context += f"and max_failures is {tolerated}"
        context += " for both together" if counts.failed <= tolerated else ""
        return cause._replace(message=f"{cause.message} (in {first.id!r}; {context})")
    # A deep tree would add a note at each level.
    if first.work_done:
        return cause
    return cause._replace(message=f"{cause.message} (in child {first.id!r})")
