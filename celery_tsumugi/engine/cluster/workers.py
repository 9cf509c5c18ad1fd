"""Each worker's lease, its capabilities (the flows and tasks that it has), and their one broker.

A worker renews its lease four times in each `tsumugi_lease`, and lists the messages that it holds.

Any worker may fire any timer of its namespace, and sends the node to its own broker. So a namespace
is tied to one broker, or two installations that shared it would run each other's nodes.
"""

import json
from collections.abc import Mapping

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.data import Backlog, Question
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.world import Confidence
from celery_tsumugi.errors import ConfigurationError, InvalidStateError
from celery_tsumugi.model import keys
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.records import Capabilities, WorkerLease
from celery_tsumugi.model.transaction import Range

_MAX_WORKERS = 10_000
_VERSIONS_REMEMBERED = 20


def renew(
    draft: Draft,
    boot: str,
    record: WorkerLease,
    capabilities: Capabilities,
    *,
    changed: bool = False,
) -> None:
    """Renews the lease. At first, and after being given up for dead, it also joins the cluster."""
    before = lease_of(draft, boot, exact=True)
    record.seen_at, record.lease = draft.now, draft.settings.lease
    draft.data.put(keys.worker(boot), record.pack())
    draft.counters.add(keys.CAPACITY, record.capacity - (before.capacity if before else 0))
    draft.timers.set(Ref("worker", boot), _removal_time(record))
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
    if record := lease_of(draft, boot, exact=True):
        draft.counters.add(keys.CAPACITY, -record.capacity)
    draft.data.transaction.clears += [keys.worker(boot).key, keys.inbox(boot)]
    draft.data.remove(keys.WORKERS, boot)
    draft.timers.set(Ref("worker", boot))


def reconcile(draft: Draft, ref: Ref) -> None:
    record = lease_of(draft, ref.owner, exact=True)
    if record and draft.now < _removal_time(record):
        draft.timers.set(ref, _removal_time(record))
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
    records = {boot: lease_of(draft, boot, exact=False) for boot in boots}
    return {
        boot: record for boot, record in records.items() if record and record.expires_at > draft.now
    }


def capabilities_of(draft: Draft, workers: Mapping[str, WorkerLease]) -> dict[str, Capabilities]:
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


def _removal_time(record: WorkerLease) -> float:
    return record.expires_at + record.lease


def admit_broker(draft: Draft, broker: str) -> None:
    """The first process that writes to the namespace settles its broker."""
    if (settled := draft.data.read(keys.BROKER)) is None:
        draft.data.put(keys.BROKER, broker)
        draft.data.transaction.frees_space = True
    elif settled != broker:
        raise ConfigurationError(
            f"the namespace {draft.settings.namespace!r} of this store belongs to an installation "
            f"whose broker is {settled}, and this process has {broker}. Give each installation a "
            "tsumugi_namespace of its own. If the broker has moved, stop the old workers and run "
            "`celery tsumugi move-broker`."
        )


def move_broker(draft: Draft, broker: str) -> None:
    if draft.data.read(keys.BROKER) not in (None, broker) and (alive := live(draft)):
        names = ", ".join(sorted(record.hostname for record in alive.values())[:10])
        raise InvalidStateError(
            f"workers still use the old broker: {names}. Stop them first; a killed one counts "
            "until its lease has run out."
        )
    draft.data.put(keys.BROKER, broker)
