"""Routes a node or a schedule to a pool process that has its code.

The process that has to decide a node may be a keeper, or may lack the right version of its flow.
It then sends `tsumugi.advance` to a queue that a worker with that version consumes. If another
worker gets the message, or it is lost, a keeper sends it again. If no live worker has the code
for long enough, the node fails.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from celery_tsumugi.engine.cluster import messages, workers
from celery_tsumugi.engine.data import Backlog
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import transitions
from celery_tsumugi.engine.world import Confidence
from celery_tsumugi.model.canvas import NOT_REGISTERED
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.node_fields import Claimable
from celery_tsumugi.model.records import Capabilities, NodeRecord, WorkerLease
from celery_tsumugi.model.shape import NodeShape, Shape

# In leases: how long live workers must lack a node's code before the node fails. Code that some
# worker once had was removed. Code that none ever had is more likely being deployed.
_WAIT_IF_REMOVED = 2
_WAIT_IF_NEW = 120
# Brokers serve their consumers in turn, so a message is passed on so often before a pause.
_BOUNCES = 4


class Need(NamedTuple):
    """Some code that a worker must have, in words and as a test."""

    what: str
    is_met_by: Callable[[Capabilities], bool]
    # The type of the failure, if no worker comes.
    error_type: str = ""


def flow_node(node: NodeRecord) -> Need:
    source = node.declared or node.fan_out or node.run.shape.nodes[0]
    name = node.run.flow
    return Need(
        f"node {source.id!r} of flow {name!r}",
        lambda worker: worker.flows.get(name, {}).get(source.id) == source.kind,
    )


def lacking(draft: Draft, node: NodeRecord, shape: NodeShape) -> Need | None:
    """Says what another worker needs to decide this declared node, or None if this one should."""
    flow, definitions = node.run.flow, draft.definitions
    if not definitions.has(flow, shape):
        return flow_node(node)
    own = definitions.shape(flow)
    if own.version != node.run.version and (need := _runs_version(draft, node, shape, own)):
        return need
    # A node that starts a flow or a workflow validates its input.
    starts_runs = definitions.version(node.task)
    return newer_version(draft, node.task, also=flow_node(node)) if starts_runs else None


def _runs_version(draft: Draft, node: NodeRecord, shape: NodeShape, own: Shape) -> Need | None:
    """Asks for the run's own version of its flow, if that is newer than ours and can be had."""
    run = node.run
    served = workers.served(draft, run.flow)
    need = Need(
        f"this run's version of flow {run.flow!r}",
        lambda worker: worker.versions.get(run.flow) == run.version,
    )
    own_since = served.get(own.version, draft.now)
    if run.version not in served:
        # It may be on its way. Waiting pays only where this node itself has changed.
        mine = own.by_id[shape.id]
        changed = (mine.after, mine.task) != (shape.after, shape.task)
        expected_until = run.created_at + draft.settings.lease * _WAIT_IF_NEW
        is_expected = own.version in served and own_since <= run.created_at
        return need if changed and is_expected and draft.now < expected_until else None
    if own_since > served[run.version]:
        return None
    return need if is_live(draft, need) else None


def newer_version(
    draft: Draft, name: str, *, queue: str = "", also: Need | None = None
) -> Need | None:
    """Asks for a live worker's newer flow or workflow, which may accept what ours refuses."""
    own = draft.definitions.version(name)
    served = workers.served(draft, name) if own else {}
    newer = {version for version, since in served.items() if since > served.get(own or "", since)}
    need = Need(
        f"the newest version of {name!r}",
        lambda worker: worker.versions.get(name) in newer and (not also or also.is_met_by(worker)),
    )
    return need if newer and is_live(draft, need, queue) else None


def other_may_accept(draft: Draft, node: NodeRecord, waited: float, is_expected: bool) -> bool:
    """Whether a worker with other code may take the arguments that this one has refused.

    With ``is_expected`` they were made for a newer task, whose worker may yet come.
    """
    if newer_version(draft, node.task, queue=node.queue):
        return True
    if waited > draft.settings.lease * _WAIT_IF_NEW:
        return False
    others = workers.signatures(draft, _consumers(draft, node.queue), node.task)
    return is_expected or bool(others - {draft.definitions.signature(node.task)})


def is_live(draft: Draft, need: Need, queue: str = "") -> bool:
    return any(
        map(need.is_met_by, workers.capabilities_of(draft, _consumers(draft, queue)).values())
    )


def _consumers(draft: Draft, queue: str) -> dict[str, WorkerLease]:
    return {b: p for b, p in workers.live(draft).items() if not queue or queue in p.queues}


def launcher(draft: Draft, name: str) -> Need | None:
    """Says what another worker needs to start this flow, or None if this one should."""
    return newer_version(draft, name) if draft.definitions.version(name) else flow(name)


def flow(name: str) -> Need:
    return Need(f"flow {name!r}", lambda worker: name in worker.flows)


def task(name: str) -> Need:
    return Need(f"task {name!r}", lambda worker: name in worker.tasks, NOT_REGISTERED)


def defer(draft: Draft, node: NodeRecord, need: Need) -> None:
    """Leaves the node to a worker that meets the need, and fails it if none comes."""
    node.note = f"a worker whose code has {need.what}"
    if ask(draft, node, need):
        node.unroutable_since = None
    else:
        live = workers.live(draft)
        # Workers of remote tasks alone prove nothing: those with the flows may just be down.
        candidates = [
            worker
            for boot, worker in workers.capabilities_of(draft, live).items()
            if node.run.flow in worker.flows or draft.settings.scheduler_queue in live[boot].queues
        ]
        removed = any(worker.flows for worker in candidates)
        give_up_on(draft, node, need, is_lacking=bool(candidates), may_be_removed=removed)


def ask(draft: Draft, subject: Claimable, need: Need, first_queue: str | None = None) -> bool:
    """Makes sure that a message is on its way. Gives False if no live worker meets the need."""
    settings, ref = draft.settings, subject.ref
    if not subject.advance_sent and not draft.world.is_keeper:
        # It spares a look at the workers, and is nearly always right.
        messages.send_advance(draft, subject, first_queue or settings.scheduler_queue)
        draft.timers.set(ref, draft.now + _resend_delay(draft, subject))
        return True
    if (queue := _queue_for(draft, need)) is None:
        draft.timers.set(ref, draft.now + settings.lease / 2)
        return False
    # A pool process has come by the message, so that went to the wrong worker.
    if draft.world.holder and subject.resends % _BOUNCES == _BOUNCES - 1:
        messages.set_sent(subject, None)
        draft.timers.set(ref, draft.now + min(subject.resends / 20, settings.lease / 2))
    elif draft.world.holder or _needs_message(draft, subject, queue):
        messages.send_advance(draft, subject, queue, again=True)
        draft.timers.set(ref, draft.now + _resend_delay(draft, subject))
    return True


def pass_to_pool(draft: Draft, boot: str, refs: Sequence[Ref]) -> None:
    """Sends what a worker of 0.1.0 has put in this worker's inbox on to its pool.

    That worker may have taken our message for it, and would never pass the message on.
    """
    live = workers.live(draft)
    if boot in live and live[boot].queues:
        queue = min(live[boot].queues, key=lambda q: sum(q in w.queues for w in live.values()))
        draft.effects.advances.update(dict.fromkeys(refs, queue))


def _resend_delay(draft: Draft, subject: Claimable) -> float:
    """It grows, since a message that a busy worker has prefetched looks lost."""
    doubled: float = draft.settings.fallback_delay * 2 ** min(subject.resends, 10)
    return min(doubled, 4 * draft.settings.lease)


def _needs_message(draft: Draft, subject: Claimable, queue: str) -> bool:
    """Tells whether the last message seems lost. If not, it sets the timer for the next look."""
    settings, delay = draft.settings, _resend_delay(draft, subject)
    if subject.sent_at is None or (not subject.resends and queue != settings.scheduler_queue):
        return True
    if (waited := draft.now - subject.sent_at) < delay:
        draft.timers.set(subject.ref, subject.sent_at + delay)
        return False
    if (backlog := draft.data.peek(Backlog(queue))) is None:
        draft.timers.set(subject.ref, draft.now + min(settings.lease / 4, delay))
        return False
    draft.timers.set(subject.ref, draft.now + settings.lease)
    return bool(backlog == 0 or waited >= settings.lease * 4 ** min(subject.resends + 1, 3))


def _queue_for(draft: Draft, need: Need) -> str | None:
    """Gives the scheduler's queue if that will do, or else the one where the odds are best."""
    live = workers.live(draft)
    boots = [
        b for b, worker in workers.capabilities_of(draft, live).items() if need.is_met_by(worker)
    ]
    everyone = Counter(queue for record in live.values() for queue in record.queues)
    able = Counter(queue for boot in boots for queue in live[boot].queues)
    if draft.settings.scheduler_queue in able:
        return draft.settings.scheduler_queue
    return max(able, key=lambda queue: able[queue] / everyone[queue], default=None)


def give_up_on(
    draft: Draft, node: NodeRecord, need: Need, *, is_lacking: bool, may_be_removed: bool = True
) -> bool:
    """Fails the node once the workers that should have its code have long lacked it."""
    if not is_lacking:
        node.unroutable_since = None
        return False
    node.unroutable_since = node.unroutable_since or draft.now
    run = node.run
    # A canvas has no version that could tell. Celery would have failed it with its first message.
    is_spent = bool(run.plan and node.resends)
    removed = is_spent or (may_be_removed and run.version in workers.served(draft, run.flow))
    delay = draft.settings.lease * (_WAIT_IF_REMOVED if removed else _WAIT_IF_NEW)
    if draft.world.confidence is not Confidence.SURE or draft.now < node.unroutable_since + delay:
        return False
    message = (
        f"no live worker's code has {need.what}. "
        "Deploy code that has it and resume the run, or start a new run."
    )
    transitions.fail(draft, node, Failure(message, need.error_type))
    return True
