"""What each worker stores about itself."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from celery_tsumugi.model.packing import Record, stored


class WorkerLease(Record):
    """What a worker writes at each renewal of its lease."""

    versioned = informs_only = True

    hostname: str = stored("h", "")
    seen_at: float = stored("s", 0.0)
    lease: float = stored("l", 0.0)
    # How many messages it can hold.
    capacity: int = stored("c", 0)
    queues: Sequence[str] = stored("q", ())
    dispatch_ids: Sequence[str] = stored("t", ())

    @property
    def expires_at(self) -> float:
        return self.seen_at + self.lease


class Capabilities(NamedTuple):
    """The code that a worker has: its tasks, and each flow's kinds of nodes and version."""

    tasks: Sequence[str]
    flows: Mapping[str, Mapping[str, str]]
    versions: Mapping[str, str]
    # By task, a digest of its parameters. They are stored apart, and read only where needed.
    signatures: Mapping[str, str | None] = {}
