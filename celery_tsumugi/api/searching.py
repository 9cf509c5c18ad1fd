"""What the text of a search means: the runs that an index leads to, and tests for all others."""

from collections.abc import Sequence
from functools import partial
from itertools import islice

from celery_tsumugi.api import run_index
from celery_tsumugi.api.run_index import Entry, Walk
from celery_tsumugi.api.run_reader import is_run_id
from celery_tsumugi.engine.canvas import plans
from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import results
from celery_tsumugi.model import keys, task_ids
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.transaction import Member, Range
from celery_tsumugi.runtime import Runtime

_NAMES_TRIED = 500
_IDS_PER_READ = 1000
# Far more than a cluster starts in a second, unless its clock stands still.
_RUNS_IN_A_SECOND = 20_000
NODES_OF_A_RUN = 2000


def by_id(runtime: Runtime, text: str) -> list[Entry]:
    """The runs that have this id, with or without their name before it."""
    registry = runtime.registry
    names = islice(dict.fromkeys((*registry.runnables, *registry.tasks)), _NAMES_TRIED)
    return _entries(runtime, [i for i in (text, *(f"{n}:{text}" for n in names)) if is_run_id(i)])


def by_task_id(runtime: Runtime, text: str) -> list[Entry]:
    """The run whose plan has this id, or from which it was derived."""
    if run := runtime.read(partial(plans.run_of, task_id=text)):
        return _entries(runtime, [run.id])
    if (origin := task_ids.origin_of(text.lower())) is None:
        return []
    walk = Walk(runtime, [keys.index()], run_index.span(runtime, origin.second, origin.second + 1))
    for _ in range(_RUNS_IN_A_SECOND // _IDS_PER_READ):
        entries = dict(walk.take(_IDS_PER_READ))
        alike = [run_id for run_id in entries if task_ids.run_digest(run_id) == origin.run_digest]
        runs = runtime.read(partial(run_index.records, run_ids=alike))
        found = [run.id for run in runs if task_ids.origin(run.id, run.created_at) == origin]
        if found or walk.is_over:
            return [(run_id, entries[run_id]) for run_id in found]
    return []


def _entries(runtime: Runtime, run_ids: Sequence[str]) -> list[Entry]:
    members = [Member(keys.index(), run_id) for run_id in run_ids]
    positions = runtime.read(lambda draft: each(members, draft.data.peek))
    return [(i, at) for i, at in zip(run_ids, positions, strict=True) if at is not None]


def may_be_task_id(text: str) -> bool:
    return task_ids.origin_of(text.lower()) is not None


def has_task(runtime: Runtime, run: RunRecord, task_id: str) -> tuple[bool, int]:
    """For an id that we have not derived. Also gives the number of nodes that it has read."""

    def look(node_ids: Sequence[str], draft: Draft) -> tuple[bool, list[str]]:
        nodes = [n for n in each(node_ids, partial(draft.records.peek, run)) if n]
        tasks = (node for node in nodes if node.kind is Kind.TASK)
        if task_id in each(tasks, partial(results.task_id_of, draft)):
            return True, []
        pages, room = [], NODES_OF_A_RUN - count
        for node in nodes:
            if size := min(node.children, room):
                pages.append(Range(keys.children(run.id, node.id), size))
                room -= size
        return False, [child_id for page in each(pages, draft.data.peek) for child_id, _ in page]

    level, count, is_found = list(run.shape.by_id)[:NODES_OF_A_RUN], 0, False
    while level:
        count += len(level)
        is_found, level = runtime.read(partial(look, level))
    return is_found, count
