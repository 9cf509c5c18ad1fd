"""Keeps a run's tags, and the indexes that lead from a tag to its runs.

Deleting a run takes it out of those indexes. A worker of 0.1.0 does not know them, so each tagged
run also has a timer, which looks now and then whether the run is still there.
"""

import json
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.model.tags import MAX_TAGS
from celery_tsumugi.model.transaction import Like

# After the run's keep time, so that the timer seldom fires.
_SLACK = 3600


class Tags(NamedTuple):
    """By their source, since a corrected input replaces only some. A later one goes first."""

    inherited: Mapping[str, str] = {}
    defined: Mapping[str, str] = {}
    given: Mapping[str, str] = {}

    @property
    def merged(self) -> dict[str, str]:
        return {**self.inherited, **self.defined, **self.given}

    @property
    def indexes(self) -> list[str]:
        return [keys.tag_index(n, v) for name, v in self.merged.items() for n in (name, "")]


def peek(draft: Draft, run: RunRecord) -> dict[str, str]:
    nonce, tags = _parse(draft.data.peek(keys.tags(run.id)))
    return tags.merged if nonce == run.nonce else {}


def read(draft: Draft, run: RunRecord) -> Tags:
    nonce, tags = _read(draft, run.id)
    return tags if nonce == run.nonce else Tags()


def passed_down(draft: Draft, parent: RunRecord) -> dict[str, str]:
    """Bounded, or each level of subflows could add more."""
    return dict(islice(read(draft, parent).merged.items(), 2 * MAX_TAGS))


def write(draft: Draft, run: RunRecord, tags: Tags) -> None:
    forget(draft, run.id)
    if not tags.merged:
        return
    draft.data.put(keys.tags(run.id), dumps([run.nonce, *map(dict, tags)]))
    for index in tags.indexes:
        draft.data.insert(index, run.id, Like(keys.index()))
    _look_later(draft, run)


def forget(draft: Draft, run_id: str) -> None:
    nonce, tags = _read(draft, run_id)
    if nonce is not None:
        for index in tags.indexes:
            draft.data.remove(index, run_id)
        draft.data.put(keys.tags(run_id), None)
        draft.timers.set(Ref("tags", run_id))


def reconcile(draft: Draft, ref: Ref) -> None:
    draft.data.need((keys.run(ref.owner), keys.tags(ref.owner)))
    run = draft.records.run(ref.owner)
    if run and not run.deleting and any(read(draft, run)):
        _look_later(draft, run)
    else:
        forget(draft, ref.owner)
        draft.timers.set(ref)


def _look_later(draft: Draft, run: RunRecord) -> None:
    keep = draft.settings.keep_finished if run.keep is None else run.keep
    due = run.due if run.finished and run.due else draft.now + keep
    draft.timers.set(Ref("tags", run.id), max(due, draft.now) + _SLACK)


def _read(draft: Draft, run_id: str) -> tuple[str | None, Tags]:
    draft.data.assume(keys.tags(run_id), None)
    return _parse(draft.data.read(keys.tags(run_id)))


def _parse(text: str | None) -> tuple[str | None, Tags]:
    nonce, *sources = json.loads(text) if text else [None]
    return nonce, Tags(*sources)
