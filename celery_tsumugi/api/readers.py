"""Builds the statuses of runs and nodes from their stored records, for `Run` and `overview`.

These reads set no guards on nodes or counters, so that a busy run cannot starve a reader.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Literal

from celery_tsumugi.api import counting, error_types, waits
from celery_tsumugi.api.status import (
    ActionStatus,
    AttemptStatus,
    EarlierInput,
    LogLine,
    NodeStatus,
    RunStatus,
    StepStatus,
)
from celery_tsumugi.broker import reprs
from celery_tsumugi.codec.values import Stored, decode
from celery_tsumugi.definition.canvas import serializing
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.engine.canvas import values
from celery_tsumugi.engine.children import failed
from celery_tsumugi.engine.cluster import messages
from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import history, journal, results
from celery_tsumugi.engine.runs import actions, corrections, revisions, tags
from celery_tsumugi.errors import InvalidInputError
from celery_tsumugi.model import keys
from celery_tsumugi.model.args import by_name
from celery_tsumugi.model.names import as_datetime, within_calendar
from celery_tsumugi.model.records import Attempt, NodeRecord, RunRecord, StepRecord
from celery_tsumugi.model.shape import CONTAINERS, MAIN, Kind
from celery_tsumugi.model.states import FAILED, NodeState, RunState
from celery_tsumugi.model.transaction import Cell, Range

# "all": everything. "own": the same, but no results collected from a fan-out's children.
# "none": no inputs, payloads, results, history, logs or steps.
Detail = Literal["all", "own", "none"]

_HIDDEN = "(hidden, since the app sets argsrepr or kwargsrepr)"
_NOT_YET_SHOWN = "(hidden until a run has sent this task once, since the app may set argsrepr)"
_NODE_KEYS = (
    keys.node,
    keys.task_id,
    keys.payload,
    keys.result,
    keys.history,
    keys.log,
    keys.progress,
)


def result_of_run(draft: Draft, registry: Registry, run: RunRecord, collect: bool = True) -> Any:
    if run.shape.result is None:
        return None
    value = results.run_result(draft, run, collect)
    return registry.rebuild_declared(run.shape.by_id[run.shape.result], value)


def run_status(
    draft: Draft, registry: Registry, run: RunRecord, detail: Detail, *, is_row: bool = False
) -> RunStatus:
    """A row of a list reads fewer cells, in a few more round trips that all rows share."""
    inputs = [] if detail == "none" else [keys.run(run.id, "input")]
    inputs += [keys.node(run.id, MAIN)] if inputs and not run.shape.is_flow else []
    idle = [keys.run(run.id, "idle")] if run.epoch else []
    notes = [keys.run(run.id, "actions")] if inputs else []
    notes += [keys.run(run.id, "inputs")] if inputs and run.epoch else []
    counters = counting.first_cells(run, is_row)
    draft.data.need((*counters, *inputs, *idle, *notes, keys.tags(run.id)))
    counts, broken = counting.nodes(draft, run, is_row), counting.broken_children(draft, run)
    result = None
    if run.state is RunState.COMPLETED and detail != "none":
        stored = results.run_result(draft, run, detail == "all")
        result = _or_plain(
            registry, partial(result_of_run, draft, registry, run, detail == "all"), stored
        )
    return RunStatus(
        id=run.id,
        flow=run.flow,
        state=run.state,
        input=_input(draft, registry, run, draft.data.peek(inputs[0])) if inputs else None,
        result=result,
        error=run.error.text if run.error else None,
        error_node=run.error_node,
        counts=counts,
        failed_children=broken.failed,
        cancelled_children=broken.cancelled,
        parent_id=run.parent[0] if run.parent else None,
        group=run.group,
        waiting_for=waits.of_run(draft, run, counts),
        resumes=run.epoch,
        restarts=run.restarts,
        revision=revisions.revision(run),
        created_at=within_calendar(run.created_at),
        started_at=as_datetime(run.started_at),
        finished_at=as_datetime(run.finished_at),
        scheduled_for=as_datetime(run.scheduled_for),
        tags=tags.peek(draft, run),
        error_type=error_types.of_run(run),
        has_canvas=run.shape.has_canvas,
        is_waiting=waits.is_waiting(draft, run),
        idle_seconds=_idle(draft, *idle) if idle else 0,
        actions=list(map(action_status, actions.of_run(draft, run.id))) if inputs else [],
        earlier_inputs=_earlier_inputs(draft, registry, run) if inputs and run.epoch else [],
    )


def action_status(action: actions.Action) -> ActionStatus:
    return ActionStatus(*action[:4], within_calendar(action.at))


def _idle(draft: Draft, cell: Cell) -> float:
    return draft.counters.value(cell, exact=False) / 1000


def _earlier_inputs(draft: Draft, registry: Registry, run: RunRecord) -> list[EarlierInput]:
    def read(epoch: int) -> EarlierInput:
        text = draft.data.peek(keys.earlier_input(run.id, epoch))
        if draft.data.peek(keys.run(run.id, "input")):
            return EarlierInput(epoch + 1, _input(draft, registry, run, text))
        main = draft.records.peek(run, MAIN)
        return EarlierInput(epoch + 1, main and _payload(draft, registry, main, text))

    return each(corrections.earlier_epochs(draft, run), read)


def _input(draft: Draft, registry: Registry, run: RunRecord, text: str | None) -> Any:
    if main := None if run.shape.is_flow else draft.records.peek(run, MAIN):
        # A workflow's input is the argument of its task.
        hidden = messages.celery_options(draft.definitions, main).get("argsrepr")
        if not text or hidden is not None or _why_hidden(draft, registry, main):
            return _payload(draft, registry, main)
    value, runnable = Stored(text), registry.runnables.get(run.flow)
    if runnable is None:
        return decode(text)
    return _or_plain(registry, partial(runnable.restore_input, value, was_accepted=True), value)


def _payload(
    draft: Draft, registry: Registry, node: NodeRecord, earlier: str | None = None
) -> dict[str, Any] | None:
    """As in Celery's logs and events, `argsrepr` and `kwargsrepr` stand in for the arguments."""
    text = None if node.kind in CONTAINERS else draft.data.peek(keys.payload(node.run.id, node.id))
    if not (text := earlier or text):
        return None
    if why := _why_hidden(draft, registry, node):
        return {"args": why}
    if not node.role:
        args, kwargs, names = decode(text)
    else:
        has_previous = node.attempts or node.state is NodeState.QUEUED
        text = values.whole_payload(draft, node, results.ITEMS_SHOWN) if has_previous else text
        args, kwargs = serializing.shown_arguments(registry.app, text)
        signature = registry.signature(node.task)
        names = signature.positional if signature else []
        if node.role.takes_previous and not has_previous:
            args.insert(0, "(the result of the step before)")
    options = messages.celery_options(draft.definitions, node)
    shown = (
        by_name(args, names) if options.get("argsrepr") is None else {"args": options["argsrepr"]}
    )
    hidden = options.get("kwargsrepr")
    return shown | (kwargs if hidden is None else {"kwargs": hidden})


def _why_hidden(draft: Draft, registry: Registry, node: NodeRecord) -> str | None:
    """An app that hides some task's arguments may hide those of a node that it has yet to send."""
    of_task = keys.hides_arguments(node.task)
    if draft.data.peek(keys.hides_arguments()):
        is_hidden = not node.attempts or draft.data.peek(of_task) == reprs.HIDDEN
        return _HIDDEN if is_hidden else None
    awaits_message = node.kind is Kind.TASK and not (node.attempts or draft.world.is_eager)
    if not (awaits_message and reprs.may_be_hidden(registry, node.task)):
        return None
    return None if draft.data.peek(of_task) == reprs.SHOWN else _NOT_YET_SHOWN


def _or_plain(registry: Registry, rebuild: Callable[[], Any], stored: Any) -> Any:
    """A status must open even if today's types no longer fit what was stored."""
    try:
        return rebuild()
    except InvalidInputError:
        return registry.plain(stored)


def node_statuses(
    draft: Draft, registry: Registry, run: RunRecord, node_ids: Sequence[str], detail: Detail
) -> list[NodeStatus]:
    """Unknown ids are left out."""
    parts = (keys.node,) if detail == "none" else _NODE_KEYS
    cells = [part(run.id, node_id) for node_id in node_ids for part in parts]
    draft.data.need(cells if detail == "none" else [*cells, keys.hides_arguments()])
    nodes = filter(None, (draft.records.peek(run, node_id) for node_id in node_ids))
    return each(nodes, partial(node_status, draft, registry, detail))


def node_status(draft: Draft, registry: Registry, detail: Detail, node: NodeRecord) -> NodeStatus:
    run_id = node.run.id
    open_children, skipped_children, broken = 0, 0, failed.Counts(0, 0)
    idle, marked = keys.idle(run_id, node.id), keys.marked(run_id, node.id)
    if was_resumed := node.run.epoch > 0:
        draft.data.need((idle, marked))
    if node.child_run and node.work_done:
        broken = failed.in_subflow(draft, node)
    if node.children:
        counter = keys.open_children(run_id, node.id)
        draft.data.need((counter, *failed.sizes(run_id, node.id), keys.halted(run_id, node.id)))
        open_children = draft.counters.value(counter, exact=False)
        broken = failed.counts(draft, run_id, node.id)
        others = max(node.children - open_children - sum(broken), 0)
        skipped_children = min(others, _skipped(draft, node, others, sum(broken)))
    return NodeStatus(
        id=node.id,
        kind=node.kind,
        task=node.task or None,
        task_id=results.task_id_of(draft, node) if node.kind is Kind.TASK else None,
        state=node.state,
        parent=node.parent_id,
        error=node.error.text if node.error else None,
        waiting_for=waits.of_node(node),
        queue=node.queue or None,
        attempts=node.attempts,
        child_run_id=node.child_run,
        children=node.children,
        open_children=open_children,
        failed_children=broken.failed,
        cancelled_children=broken.cancelled,
        skipped_children=skipped_children,
        created_at=as_datetime(node.created_at),
        started_at=as_datetime(node.started_at),
        finished_at=as_datetime(node.finished_at),
        idle_seconds=_idle(draft, idle) if was_resumed else 0,
        is_marked=was_resumed and draft.data.peek(marked) is not None,
        awaited_events=list(node.awaits_events),
        awaited_topics=list(node.awaits_topics),
        **_values(draft, registry, node, detail),
    )


def _skipped(draft: Draft, node: NodeRecord, others: int, broken: int) -> int:
    """``others`` counts the children that have ended and not failed. It reads none but one."""
    if node.kind is Kind.TASK:
        return 0
    run = node.run
    source = draft.records.peek(run, node.source) if node.source else None
    if source and source.is_broken:
        return others
    halted = draft.counters.value(keys.halted(run.id, node.id), exact=False)
    if node.kind is Kind.CHAIN and halted:
        # A task that ends its chain has completed.
        first = draft.records.peek(run, node.child_id(others - halted))
        return halted - bool(first and first.kind is Kind.TASK and first.work_done)
    if node.kind is Kind.CHAIN and broken:
        page = draft.data.peek(Range(keys.failed_children(run.id, node.id), 1))
        return max(others - int(page[0][1]), 0) if page else 0
    return halted


def _values(draft: Draft, registry: Registry, node: NodeRecord, detail: Detail) -> dict[str, Any]:
    if detail == "none":
        return {
            "payload": None,
            "result": None,
            "progress": None,
            "history": [],
            "logs": [],
            "steps": [],
        }
    run_id = node.run.id
    return {
        "payload": _payload(draft, registry, node),
        "steps": _steps(draft, node) if node.attempts else [],
        "result": _result(draft, registry, node, detail == "all"),
        "progress": decode(draft.data.peek(keys.progress(run_id, node.id))),
        "history": _history(draft, node),
        "logs": [_log_line(*entry) for entry in journal.logs(draft, node)],
    }


def _result(draft: Draft, registry: Registry, node: NodeRecord, collect: bool) -> Any:
    if not node.work_done or (
        (node.kind is Kind.FAN_OUT or node.is_replaced) and not node.finished
    ):
        return None
    stored = results.result_of(draft, node, collect)
    if node.declared:
        return _or_plain(
            registry, partial(registry.rebuild_declared, node.declared, stored), stored
        )
    return _or_plain(
        registry, partial(registry.rebuild_result, node.task, node.kind, stored), stored
    )


def _history(draft: Draft, node: NodeRecord) -> list[AttemptStatus]:
    attempts = history.parse(draft.data.peek(keys.history(node.run.id, node.id)))
    if node.attempt_at is not None:
        outcome = "completed" if node.work_done else "running"
        attempts.append(
            Attempt(node.attempts, outcome, node.worker, node.attempt_at, node.finished_at, None)
        )
    epochs = [0] * len(attempts)
    is_marked = False
    if node.run.epoch:
        cells = [history.epoch_cell(node, attempt.number) for attempt in attempts]
        draft.data.need(cells)
        # A worker of 0.1.0 notes none.
        epochs = list(accumulate((int(draft.data.peek(cell) or 0) for cell in cells), max))
        is_marked = draft.data.peek(keys.marked(node.run.id, node.id)) is not None
    return [
        AttemptStatus(
            a.number,
            a.outcome,
            a.worker,
            a.error,
            within_calendar(a.started_at),
            as_datetime(a.finished_at),
            epoch,
            a is attempts[-1] and not is_marked and _stands(node, a.outcome),
        )
        for a, epoch in zip(attempts, epochs, strict=True)
    ]


def _stands(node: NodeRecord, outcome: str) -> bool:
    """Of its last attempt."""
    if outcome == "completed":
        return node.work_done
    return node.halts if outcome == "ignored" else node.state in FAILED


def _steps(draft: Draft, node: NodeRecord) -> list[StepStatus]:
    latest = {step.name: step for step in journal.steps(draft, node)}
    return list(map(_step_status, latest.values()))


def _step_status(step: StepRecord) -> StepStatus:
    value, error = decode(step.value), None
    if step.kind in ("raised", "uncaught", "failed"):
        error = f"{value['class'].rpartition('.')[2]}: {value['message']}"
    if step.kind != "done":
        value = None
    return StepStatus(
        step.name,
        step.kind,
        value,
        error,
        None if step.at == math.inf else within_calendar(step.at),
    )


def _log_line(at: float, attempt: int, text: str) -> LogLine:
    line = LogLine(text)
    line.at, line.attempt = within_calendar(at), attempt
    return line
