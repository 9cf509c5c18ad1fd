"""Workers' leases, and what each one says it can do."""

import json
from collections.abc import Mapping

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.draft import Backlog, Confidence, Draft, Question
from celery_tsumugi.model import keys
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.records import Capabilities, FiringRecord, NodeRecord, WorkerLease
from celery_tsumugi.model.transaction import Range

_MAX_WORKERS = 10_000
_VERSIONS_REMEMBERED = 20


def renew(
    draft: Draft,
    boot: str,
    worker_lease: WorkerLease,
    capabilities: Capabilities,
    *,
    changed: bool = False,
) -> None:
    """Also joins the cluster: at first, and after being given up for dead."""
    before = lease_of(draft, boot, exact=True)
    worker_lease.seen_at, worker_lease.lease = draft.now, draft.settings.lease
    draft.put(keys.worker(boot), worker_lease.pack())
    draft.add(keys.CAPACITY, worker_lease.capacity - (before.capacity if before else 0))
    draft.set_timer(Ref("worker", boot), _removal_time(worker_lease))
    if before is None or changed:
        draft.insert(keys.WORKERS, boot, 0)
        draft.put(keys.worker(boot, "advert"), dumps(capabilities[:3]))
        draft.put(keys.worker(boot, "signatures"), dumps(capabilities.signatures))
        draft.need(map(keys.served, capabilities.versions))
        for flow, version in capabilities.versions.items():
            draft.read(keys.served(flow))
            if version not in (earlier := served(draft, flow)):
                latest = [(version, draft.now), *earlier.items()][:_VERSIONS_REMEMBERED]
                draft.put(keys.served(flow), dumps(latest))


def remove(draft: Draft, boot: str) -> None:
    if worker_lease := lease_of(draft, boot, exact=True):
        draft.add(keys.CAPACITY, -worker_lease.capacity)
    draft.transaction.clears += [keys.worker(boot).key, keys.inbox(boot)]
    draft.remove(keys.WORKERS, boot)
    draft.set_timer(Ref("worker", boot))


def reconcile(draft: Draft, ref: Ref) -> None:
    worker_lease = lease_of(draft, ref.owner, exact=True)
    if worker_lease and draft.now < _removal_time(worker_lease):
        draft.set_timer(ref, _removal_time(worker_lease))
    elif draft.world.confidence is Confidence.SURE:
        remove(draft, ref.owner)
    else:
        draft.set_timer(ref, draft.now + draft.settings.lease)


def hold(draft: Draft, subject: NodeRecord | FiringRecord) -> None:
    """Gives this pool process a claim on the callbacks of a node or schedule."""
    subject.token, subject.holder, subject.claimed_at = draft.mint(), draft.world.holder, draft.now
    draft.claims[subject.ref] = subject.token
    draft.set_timer(
        subject.ref, draft.now + min(draft.settings.lease, draft.settings.callback_seconds)
    )


def held_until(draft: Draft, subject: NodeRecord | FiringRecord) -> float | None:
    """When to look again at a claim, on a body or on callbacks. None if its holder is lost."""
    holder, claimed_at, lease = subject.holder, subject.claimed_at or 0, draft.settings.lease
    if holder is None or holder == draft.lost_holder:
        return None
    if draft.now < claimed_at + lease:
        return claimed_at + lease
    if draft.world.confidence is not Confidence.SURE:
        return draft.now + lease / 8
    worker_lease = lease_of(draft, holder.boot, exact=False)
    if worker_lease and worker_lease.expires_at > draft.now:
        too_early_to_tell = worker_lease.seen_at < claimed_at + worker_lease.lease / 2
        if too_early_to_tell or holder.dispatch_id in worker_lease.dispatch_ids:
            return worker_lease.expires_at
    draft.read(keys.worker(holder.boot))
    return None


def next_look(draft: Draft) -> float:
    """For a timeout that has passed, and that this process may not act on."""
    return draft.now + min(draft.settings.lease / 8, 0.25)


def lease_of(draft: Draft, boot: str, *, exact: bool) -> WorkerLease | None:
    text = draft.read(keys.worker(boot)) if exact else draft.peek(keys.worker(boot))
    return WorkerLease.unpack(text) if text else None


def live(draft: Draft) -> dict[str, WorkerLease]:
    boots = [boot for boot, _ in draft.peek(Range(keys.WORKERS, _MAX_WORKERS))]
    draft.need(map(keys.worker, boots))
    worker_leases = {boot: lease_of(draft, boot, exact=False) for boot in boots}
    return {
        boot: worker_lease
        for boot, worker_lease in worker_leases.items()
        if worker_lease and worker_lease.expires_at > draft.now
    }


def capabilities_by_boot(
    draft: Draft, workers: Mapping[str, WorkerLease]
) -> dict[str, Capabilities]:
    draft.need(keys.worker(boot, "advert") for boot in workers)
    texts = {boot: draft.peek(keys.worker(boot, "advert")) for boot in workers}
    return {boot: Capabilities(*json.loads(text)[:3]) for boot, text in texts.items() if text}


def signatures(draft: Draft, workers: Mapping[str, WorkerLease], task: str) -> set[str]:
    """The digests of the task's parameters, among those workers that have it."""
    cells = [keys.worker(boot, "signatures") for boot in workers]
    draft.need(cells)
    return {found for cell in cells if (found := json.loads(draft.peek(cell) or "{}").get(task))}


def is_about_workers(question: Question) -> bool:
    return not isinstance(question, Backlog) and question.key.startswith(("workers", "worker:"))


def served(draft: Draft, flow: str) -> dict[str, float]:
    """The versions that workers have had, the newest first, and since when."""
    return dict(json.loads(draft.peek(keys.served(flow)) or "[]"))


def _removal_time(worker_lease: WorkerLease) -> float:
    return worker_lease.expires_at + worker_lease.lease
