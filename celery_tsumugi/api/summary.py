"""Counts each flow's runs that are active, waiting or failed, at a bounded cost."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from celery_tsumugi.api import error_types, run_index, waits
from celery_tsumugi.api.status import ErrorCount, FlowSummary
from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.model.states import RunState
from celery_tsumugi.model.transaction import Range, Size
from celery_tsumugi.runtime import Runtime

_STATES = RunState.RUNNING, RunState.SCHEDULED, RunState.FAILED
# The newest ids of each state, which name the single tasks and canvases that have such runs.
_IDS_READ = 1000
_MAX_OTHER_NAMES = 200
# Shared out among the flows, so that one flow's trouble does not hide another's.
_RUNNING_READ, _FAILED_READ = 2000, 500
_ERRORS_LISTED = 3
# An SQL store may have to count a set's members.
MAX_COUNT = 1_000_000


def summary(runtime: Runtime) -> list[FlowSummary]:
    names = runtime.read(partial(_names, list(runtime.registry.runnables)))
    sizes = [Size(keys.index(name, state), 0, MAX_COUNT) for name in names for state in _STATES]
    counts = runtime.read(lambda draft: each(sizes, draft.data.peek))
    running, scheduled, failed = (dict(zip(names, counts[n::3], strict=True)) for n in range(3))
    waiting = runtime.read(partial(_waiting, _shares(running, _RUNNING_READ)))
    broken = runtime.read(partial(_newest, RunState.FAILED, _shares(failed, _FAILED_READ)))
    return [
        FlowSummary(
            flow=name,
            active=waiting[name, False],
            waiting=waiting[name, True] + scheduled[name],
            unexamined=max(0, running[name] - waiting[name, False] - waiting[name, True]),
            failed=failed[name],
            errors=_errors([run for run in broken if run.flow == name]),
        )
        for name in names
        if name in runtime.registry.runnables or running[name] or scheduled[name] or failed[name]
    ]


def _names(defined: Sequence[str], draft: Draft) -> list[str]:
    pages = [Range(keys.index(None, state), _IDS_READ, descending=True) for state in _STATES]
    ids = [run_id for page in each(pages, draft.data.peek) for run_id, _ in page]
    # A task's name may have a colon, so the record has the last word.
    samples = {run_id.rpartition(":")[0]: run_id for run_id in ids}
    others = [run_id for name, run_id in samples.items() if name.partition(":")[0] not in defined]
    runs = run_index.records(draft, others[:_MAX_OTHER_NAMES])
    return sorted({*defined, *(run.flow for run in runs)})


def _shares(sizes: dict[str, int], total: int) -> dict[str, int]:
    """What a small flow leaves over goes to the larger ones."""
    shares: dict[str, int] = {}
    for name in sorted(sizes, key=sizes.__getitem__):
        shares[name] = min(sizes[name], total // (len(sizes) - len(shares)))
        total -= shares[name]
    return shares


def _newest(state: RunState, shares: dict[str, int], draft: Draft) -> list[RunRecord]:
    pages = [
        Range(keys.index(n, state), size, descending=True) for n, size in shares.items() if size
    ]
    ids = [run_id for page in each(pages, draft.data.peek) for run_id, _ in page]
    return [run for run in run_index.records(draft, ids) if run.state is state]


def _waiting(shares: dict[str, int], draft: Draft) -> Counter[tuple[str, bool]]:
    runs = _newest(RunState.RUNNING, shares, draft)
    return Counter(each(runs, lambda run: (run.flow, waits.is_waiting(draft, run))))


def _errors(runs: Sequence[RunRecord]) -> list[ErrorCount]:
    newest = {error_types.of_run(run): run for run in reversed(runs)}
    return [
        ErrorCount(kind, count, error.message.partition("\n")[0], newest[kind].id)
        for kind, count in Counter(map(error_types.of_run, runs)).most_common(_ERRORS_LISTED)
        if kind and (error := newest[kind].error)
    ]
