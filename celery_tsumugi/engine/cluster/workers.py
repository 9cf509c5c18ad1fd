"""Workers' leases, and what each one says it can do."""

import json
from collections.abc import Mapping

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.data import Backlog, Question
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.world import Confidence
from celery_tsumugi.model import keys
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.transaction import Range
from celery_tsumugi.model.workers import Capabilities, WorkerLease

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
    draft.data.put(keys.worker(boot), worker_lease.pack())
    draft.counters.add(keys.CAPACITY, worker_lease.capacity - (before.capacity if before else 0))
    draft.timers.set(Ref("worker", boot), _removal_time(worker_lease))
    if before is None or changed:
        draft.data.insert(keys.WORKERS, boot, 0)
        draft.data.put(keys.worker(boot, "advert"), dumps(capabilities[:3]))
        draft.data.put(keys.worker(boot, "signatures"), dumps(capabilities.signatures))
        draft.data.need(map(keys.served, capabilities.versions))
        for flow, version in capabilities.versions.items():
            draft.data.read(keys.served(flow))
            if version not in (earlier := served(draft, flow)):
                latest = [(version, draft.now), *earlier.items()][:_VERSIONS_REMEMBERED]
                draft.data.put(keys.served(flow), dumps(latest))


def remove(draft: Draft, boot: str) -> None:
    if worker_lease := lease_of(draft, boot, exact=True):
        draft.counters.add(keys.CAPACITY, -worker_lease.capacity)
    draft.data.transaction.clears += [keys.worker(boot).key, keys.inbox(boot)]
    draft.data.remove(keys.WORKERS, boot)
    draft.timers.set(Ref("worker", boot))


def reconcile(draft: Draft, ref: Ref) -> None:
    worker_lease = lease_of(draft, ref.owner, exact=True)
    if worker_lease and draft.now < _removal_time(worker_lease):
        draft.timers.set(ref, _removal_time(worker_lease))
    elif draft.world.confidence is Confidence.SURE:
        remove(draft, ref.owner)
    else:
        draft.timers.set(ref, draft.now + draft.settings.lease)


def lease_of(draft: Draft, boot: str, *, exact: bool) -> WorkerLease | None:
    text = draft.data.read(keys.worker(boot)) if exact else draft.data.peek(keys.worker(boot))
    return WorkerLease.unpack(text) if text else None


def live(draft: Draft) -> dict[str, WorkerLease]:
    boots = [boot for boot, _ in draft.data.peek(Range(keys.WORKERS, _MAX_WORKERS))]
    draft.data.need(map(keys.worker, boots))
    worker_leases = {boot: lease_of(draft, boot, exact=False) for boot in boots}
    return {
        boot: worker_lease
        for boot, worker_lease in worker_leases.items()
        if worker_lease and worker_lease.expires_at > draft.now
    }


def capabilities_by_boot(
    draft: Draft, workers: Mapping[str, WorkerLease]
) -> dict[str, Capabilities]:
    draft.data.need(keys.worker(boot, "advert") for boot in workers)
    texts = {boot: draft.data.peek(keys.worker(boot, "advert")) for boot in workers}
    return {boot: Capabilities(*json.loads(text)[:3]) for boot, text in texts.items() if text}


def signatures(draft: Draft, workers: Mapping[str, WorkerLease], task: str) -> set[str]:
    """The digests of the task's parameters, among those workers that have it."""
    cells = [keys.worker(boot, "signatures") for boot in workers]
    draft.data.need(cells)
    return {
        found for cell in cells if (found := json.loads(draft.data.peek(cell) or "{}").get(task))
    }


def is_about_workers(question: Question) -> bool:
    return not isinstance(question, Backlog) and question.key.startswith(("workers", "worker:"))


def served(draft: Draft, flow: str) -> dict[str, float]:
    """The versions that workers have had, the newest first, and since when."""
    return dict(json.loads(draft.data.peek(keys.served(flow)) or "[]"))


def _removal_time(worker_lease: WorkerLease) -> float:
    return worker_lease.expires_at + worker_lease.lease
