"""The claim that a worker makes before it runs a node's body.

A message may arrive twice, or after a cancel. Only the claim whose dispatch id matches the record's
succeeds, and it also checks pauses and limits. Since the message carries the records as they were
sent, a claim usually needs one round trip and no read.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from celery_tsumugi.engine.cluster import batches, holders, messages
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import places
from celery_tsumugi.engine.nodes import (
    assignments,
    attempts,
    deadlines,
    declared,
    dispatch,
    history,
    transitions,
)
from celery_tsumugi.engine.runs import lifecycle
from celery_tsumugi.model import keys
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.messages import Entry
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.model.packing import UNREADABLE
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import NodeShape
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.model.transaction import Cell, Range

# Beyond this many, a node's joins are counted down blindly.
_JOINS_FETCHED = 20
# How many of the nodes that a commit queues are offered to its own process.
_OFFERED = 8


class Claimant(NamedTuple):
    holder: Holder
    hostname: str
    # False where the message has something that belongs to its own node alone.
    may_swap: bool = True
    # The seconds that callbacks have taken since the draft's time. They do not count as the body's.
    lag: float = 0
    # The id of the message, while it has run no node.
    task_id: str | None = None
    # Whether it may run a node that has not come as a message's own.
    accepts: Callable[[NodeRecord], bool] = lambda node: True


class Claim(NamedTuple):
    node: NodeRecord | None
    # The entries that need no further claim. One that has given way to another node still does.
    settled: Sequence[Entry] = ()
    # Further nodes that it has claimed.
    along: Sequence[NodeRecord] = ()
    # Further nodes that the commit has queued for this process, with no message.
    kept: Sequence[Entry] = ()
    # The node is a more urgent one, taken in place of the entry's.
    overtakes: bool = False


class Offer(NamedTuple):
    node: NodeRecord
    # It has `inline=True`, so its task need not be short.
    is_wanted: bool
    # Whether no queued node of its task has a higher priority. It may cost a read, so ask last.
    is_next: Callable[[], bool]


def claim(draft: Draft, entry: Entry, claimant: Claimant) -> Claim:
    """Claims the entry's node, or a more urgent node of the same task in its place."""
    if (node := _queued(draft, entry)) is None:
        return Claim(None, [entry])
    if claimant.task_id is None and not claimant.accepts(node):
        return Claim(None)
    better = _more_urgent(draft, node) if claimant.may_swap else None
    if better := better if better and claimant.accepts(better) else None:
        dispatch.note_yield(draft, node)
    taken = take(draft, better or node, claimant)
    if taken is node and not node.role and claimant.task_id and claimant.task_id != node.message_id:
        # An override of `apply_async` has chosen it.
        draft.data.put(keys.task_id(node.run.id, node.id), claimant.task_id)
    return Claim(taken, overtakes=True) if better else Claim(taken, [entry])


def claim_after_options(draft: Draft, entry: Entry, claimant: Claimant) -> NodeRecord | None:
    """Claims the entry's node after all, if this draft has called its option functions."""
    if entry.ref in draft.calls.permitted and (queued := draft.effects.outbox.get(entry.ref)):
        return take(draft, queued.node, claimant)
    return None


def claim_inline(
    draft: Draft, claimant: Claimant, choose: Callable[[Iterator[Offer]], Sequence[NodeRecord]]
) -> Claim | None:
    """Offers the nodes that this draft was about to send. Claims the first that is chosen."""
    if not (chosen := choose(_offers(draft))):
        return None
    first = take(draft, chosen[0], claimant)
    kept = []
    for node in chosen[1:]:
        if draft.effects.outbox.pop(node.ref, None):
            kept.append(_entry_of(node))
    return Claim(first, (), (), kept)


def _offers(draft: Draft) -> Iterator[Offer]:
    for node, _, _ in islice(draft.effects.outbox.values(), _OFFERED):
        options = assignments.options_of(draft, node)
        may_be_alone = options.inline or not node.is_batched
        if may_be_alone and batches.may_skip_broker(draft, node, options):
            yield Offer(node, bool(options.inline), partial(_is_next, draft, node))


def _is_next(draft: Draft, node: NodeRecord) -> bool:
    return not _more_urgent(draft, node)


def _entry_of(node: NodeRecord) -> Entry:
    return Entry(node.run.id, node.id, node.dispatch_id or "", node.run.pack(), node.pack())


def claim_along(draft: Draft, first: Claim, entries: Iterable[Entry], claimant: Claimant) -> Claim:
    """Claims further children of an explicit `batch` at once, as far as all are safe to repeat."""
    if not (first.node and first.settled and _may_go_together(draft, first.node)):
        return first
    along: list[NodeRecord] = []
    settled = list(first.settled)
    for entry in entries:
        if node := _queued(draft, entry):
            is_next = claimant.accepts(node) and _is_next(draft, node)
            if not (is_next and _may_go_together(draft, node)):
                break
            along += filter(None, [take(draft, node, claimant)])
        settled.append(entry)
    return first._replace(settled=settled, along=along)


def _may_go_together(draft: Draft, node: NodeRecord) -> bool:
    """Its claim comes early and its outcome late, so no clock and no limit may count that time."""
    if not node.is_batched or node.lanes:
        return False
    options = assignments.options_of(draft, node)
    is_timed = options.timeout or draft.definitions.deadline(node.task)
    is_repeated = options.guarantee == "at-least-once" and node.stalls < options.max_stalls
    return is_repeated and not is_timed


def _queued(draft: Draft, entry: Entry) -> NodeRecord | None:
    draft.data.assume(keys.run(entry.run_id), entry.run_record)
    draft.data.assume(keys.node(entry.run_id, entry.node_id), entry.node_record)
    node = draft.records.locate(entry.run_id, entry.node_id)
    return node if node and node.dispatch_id == entry.dispatch_id else None


def _more_urgent(draft: Draft, node: NodeRecord) -> NodeRecord | None:
    urgent = keys.urgent(node.task, node.queue)
    if not node.urgent and draft.data.has_room(urgent, 1):
        return None
    for name, _ in draft.data.peek(Range(urgent, 1)):
        _, run_id, node_id = Ref.parse(name)
        # A head that cannot be read here must not hold up the other runs' nodes.
        with suppress(*UNREADABLE):
            head = draft.records.locate(run_id, node_id)
            if head and head.urgent and _priority(draft, head) > _priority(draft, node):
                # Celery has applied the message's options, such as a time limit.
                of = partial(messages.celery_options, draft.definitions)
                return head if of(head) == of(node) else None
    return None


def _priority(draft: Draft, node: NodeRecord) -> int:
    return assignments.options_of(draft, node).priority


def take(draft: Draft, node: NodeRecord, claimant: Claimant) -> NodeRecord | None:
    """Starts the attempt and gives the node, unless it has to stop or to wait."""
    deadlines.check(draft, node)
    deadlines.check_siblings(draft, node)
    if node.run.under:
        lifecycle.inherit_abort(draft, node.run)
    if node.abort:
        transitions.stop(draft, node)
        return None
    assignments.learn_policy(draft, node)
    options = assignments.options_of(draft, node)
    due = dispatch.end_of_delay(node, options) or draft.now
    if draft.now < due or draft.definitions.late_options(node):
        places.leave_after_attempt(draft, node)
        places.free_window_slot(draft, node)
        transitions.schedule(draft, node, due)
        assignments.note_late_options(draft, node)
        return None
    if full := places.take(draft, node, options):
        dispatch.park(draft, node, full)
        return None
    timeout_at = options.timeout and draft.now + claimant.lag + options.timeout
    transitions.move(draft, node, NodeState.RUNNING, timeout_at)
    holders.claim(draft, node, claimant.holder, claimant.lag)
    history.begin(draft, node, claimant.hostname)
    deadlines.start(draft, node)
    attempts.reconcile(draft, node)
    draft.data.transaction.reads += _needed_later(draft, node)
    return node


def _needed_later(draft: Draft, node: NodeRecord) -> list[Cell]:
    """Names what the body and its outcome's commit will read, so that the claim fetches it."""
    run, cells = node.run, [keys.payload(node.run.id, node.id)]
    if not node.is_on_first_pass:
        cells.append(keys.step(run.id, node.id, node.step_generation, 0))
    if (role := node.role) and role.takes_previous and node.source:
        cells.append(keys.result(run.id, node.source))
    if role and role.has_next:
        cells += keys.node(run.id, next_id := node.next_id), keys.payload(run.id, next_id)
    if node.parent_id:
        return cells
    if not (successors := run.shape.successors[node.id]):
        return [*cells, keys.run(run.id, "open"), keys.run(run.id, "failed")]
    # A join fetches the input along with its dependencies, and failures are the exception.
    for each in successors:
        is_next = len(each.after) == 1 and each.trigger != "failure"
        if is_next and declared.reads_values(draft, run, each):
            cells.append(keys.run(run.id, "input"))
            break
    for join in run.shape.joins[node.id][:_JOINS_FETCHED]:
        cells += _for_join(draft, node, join)
    return cells


def _for_join(draft: Draft, node: NodeRecord, join: NodeShape) -> Iterator[Cell]:
    """If the node is known to be the last of a few, its outcome's commit will decide the join."""
    run, count = node.run, len(join.after)
    yield (cell := keys.joined(run.id, join.id))
    is_known = count <= _JOINS_FETCHED and cell in draft.data.known
    is_last = is_known and draft.counters.value(cell, count, exact=False) == 1
    if is_last and declared.reads_values(draft, run, join):
        yield keys.run(run.id, "input")
        for other in join.after:
            if other != node.id:
                yield from (keys.node(run.id, other), keys.result(run.id, other))
