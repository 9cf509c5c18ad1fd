"""Holds a node's step records in memory, and keeps them while the node sleeps.

A stored record never changes, and each has the next number. So a process that has run an earlier
pass fetches only the records that are new.
"""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from celery_tsumugi.body.attempt import Attempt
from celery_tsumugi.engine.nodes import journal
from celery_tsumugi.model.records import NodeRecord, StepRecord
from celery_tsumugi.scheduler.core import Scheduler

# For each process.
KEPT_BYTES = 32 * 2**20
_BYTES_PER_RECORD = 400
# The kinds of record that give their step's result or error.
ENDED = frozenset({"done", "raised", "uncaught", "timed out"})


@dataclass(slots=True)
class Journal:
    # The latest record of each name.
    latest: dict[str, StepRecord] = field(default_factory=dict)
    # The steps that have ended, in the order in which they did, with the numbers of those records.
    ended: dict[str, int] = field(default_factory=dict)
    count: int = 0
    size: int = 0

    def add(self, record: StepRecord) -> None:
        self.latest[record.name] = record
        if record.kind in ENDED:
            self.ended.setdefault(record.name, self.count)
        else:
            self.ended.pop(record.name, None)
        self.count += 1
        self.size += _BYTES_PER_RECORD + len(record.name) + len(record.value or "")


@dataclass(slots=True)
class _Kept:
    journals: OrderedDict[tuple[str, ...], Journal] = field(default_factory=OrderedDict)
    size: int = 0


_kept: WeakKeyDictionary[Scheduler, _Kept] = WeakKeyDictionary()
_lock = threading.Lock()


def load(attempt: Attempt) -> Journal:
    """The attempt has it to itself, until it calls `keep`."""
    node, session = attempt.node, attempt.session
    if node.is_on_first_pass:
        return Journal()
    with _lock:
        kept = _kept.setdefault(session.scheduler, _Kept())
        found = kept.journals.pop(_key(node), None) or Journal()
        kept.size -= found.size
    read = partial(journal.steps_page, node=node, known=found.count)
    while page := session.view(partial(read, first=found.count)):
        for record in page:
            found.add(record)
    return found


def keep(attempt: Attempt, own: Journal) -> None:
    if own.size > KEPT_BYTES:
        return
    with _lock:
        kept = _kept.setdefault(attempt.session.scheduler, _Kept())
        if kept.journals.setdefault(_key(attempt.node), own) is own:
            kept.size += own.size
        while kept.size > KEPT_BYTES:
            kept.size -= kept.journals.popitem(last=False)[1].size


def _key(node: NodeRecord) -> tuple[str, ...]:
    return node.run.id, node.run.nonce, node.id, node.step_generation
