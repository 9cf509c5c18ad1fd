"""Work that this process lacks the code for goes to a worker that has it.

The first try is a message to the scheduler's queue. Since any worker may get that, and any may
fire the timer, later tries go to the inbox of a worker whose advert fits.
"""

from collections.abc import Callable
from typing import NamedTuple

from celery_tsumugi.engine import moves, workers
from celery_tsumugi.engine.code import CallbackError
from celery_tsumugi.engine.draft import Draft, Sight, Soon
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Launch
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.records import Advert, NodeRecord
from celery_tsumugi.model.shape import NodeShape
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.model.transaction import Member
from celery_tsumugi.model.values import Stored

# In leases: how long live workers must lack a node's code before the node fails. Code that some
# worker once had was removed. Code that none ever had is more likely being deployed.
_PATIENCE_IF_REMOVED = 2
_PATIENCE_IF_NEW = 120


class Need(NamedTuple):
    what: str
    is_met_by: Callable[[Advert], bool]


def flow_node(node: NodeRecord) -> Need:
    source = node.declared or node.fan_out or node.run.shape.nodes[0]
    flow = node.run.flow
    return Need(
        f"node {source.id!r} of flow {flow!r}",
        lambda advert: advert.flows.get(flow, {}).get(source.id) == source.kind,
    )


def newer_code(draft: Draft, node: NodeRecord, shape: NodeShape) -> Need | None:
    """Older callbacks may not fit a newer run, so that goes to its own version if it can."""
    run, own = node.run, draft.code.shape(node.run.flow)
    if own.version == run.version:
        return None
    served = workers.served(draft, run.flow)
    need = Need(
        f"this run's version of flow {run.flow!r}",
        lambda advert: advert.versions.get(run.flow) == run.version,
    )
    own_since = served.get(own.version, draft.now)
    if run.version not in served:
        # It may be on its way. Waiting pays only where this node itself has changed.
        mine = own.by_id[shape.id]
        changed = (mine.after, mine.task) != (shape.after, shape.task)
        expected_until = run.created_at + draft.settings.lease * _PATIENCE_IF_NEW
        is_expected = own.version in served and own_since <= run.created_at
        return need if changed and is_expected and draft.now < expected_until else None
    if own_since > served[run.version]:
        return None
    return need if _is_live(draft, need) else None


def newer_version(
    draft: Draft, name: str, *, queue: str = "", also: Need | None = None
) -> Need | None:
    """Of a flow or workflow, if a live worker has one. It may take an input that ours refuses."""
    own = draft.code.version(name)
    served = workers.served(draft, name) if own else {}
    newer = {version for version, since in served.items() if since > served.get(own or "", since)}
    need = Need(
        f"the newest version of {name!r}",
        lambda advert: advert.versions.get(name) in newer and (not also or also.is_met_by(advert)),
    )
    return need if newer and _is_live(draft, need, queue) else None


def newer_target(draft: Draft, node: NodeRecord) -> Need | None:
    """For a declared node that starts flows or workflows, and so validates their input."""
    starts_runs = draft.code.version(node.task)
    return newer_version(draft, node.task, also=flow_node(node)) if starts_runs else None


def _is_live(draft: Draft, need: Need, queue: str = "") -> bool:
    live = {b: p for b, p in workers.live(draft).items() if not queue or queue in p.queues}
    return any(map(need.is_met_by, workers.adverts(draft, live).values()))


def launch(draft: Draft, ref: Ref, name: str, value: Stored) -> Launch | Need:
    """A run with a stored input, or what another worker must have in order to start it."""
    try:
        plan = draft.ask(ref, draft.code.launch, name, value)
    except CallbackError:
        if need := newer_version(draft, name):
            return need
        raise
    return plan or Need(f"flow {name!r}", lambda advert: name in advert.flows)


def task(name: str) -> Need:
    return Need(f"task {name!r}", lambda advert: name in advert.tasks)


def defer(draft: Draft, node: NodeRecord, need: Need) -> None:
    node.note = f"a worker whose code has {need.what}"
    if not node.deferred:
        node.deferred = True
        draft.timers[node.ref] = Soon.BY_MESSAGE
    elif offer(draft, node.ref, need):
        node.orphaned_at = None
    else:
        live = workers.live(draft)
        # Workers of remote tasks alone prove nothing: those with the flows may just be down.
        witnesses = [
            advert
            for boot, advert in workers.adverts(draft, live).items()
            if node.run.flow in advert.flows or draft.settings.scheduler_queue in live[boot].queues
        ]
        removed = any(advert.flows for advert in witnesses)
        give_up_on(draft, node, need, lacking=bool(witnesses), may_be_removed=removed)


def offer(draft: Draft, ref: Ref, need: Need) -> bool:
    adverts = workers.adverts(draft, workers.live(draft))
    able = [boot for boot, advert in adverts.items() if need.is_met_by(advert)]
    draft.set_timer(ref, draft.now + draft.settings.lease / 2)
    if able:
        boot = able[int(draft.nonce, 16) % len(able)]
        # A removed worker's inbox would never be emptied.
        draft.transaction.guards[Member(keys.WORKERS, boot)] = 0
        draft.insert(keys.inbox(boot), ref.name, 0)
    return bool(able)


def give_up_on(
    draft: Draft, node: NodeRecord, need: Need, *, lacking: bool, may_be_removed: bool = True
) -> bool:
    """Fails the node once the workers that should have its code have long been ``lacking`` it."""
    if not lacking:
        node.orphaned_at = None
        return False
    node.orphaned_at = node.orphaned_at or draft.now
    run = node.run
    removed = may_be_removed and run.version in workers.served(draft, run.flow)
    patience = draft.settings.lease * (_PATIENCE_IF_REMOVED if removed else _PATIENCE_IF_NEW)
    if draft.world.sight is not Sight.SURE or draft.now < node.orphaned_at + patience:
        return False
    message = (
        f"no live worker's code has {need.what} any more. "
        "Deploy code that has it and resume the run, or start a new run."
    )
    node.kept = False
    moves.conclude(draft, node, NodeState.FAILED, Failure(message))
    return True
