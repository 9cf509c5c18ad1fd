"""Runs a step that is a task, a canvas or a flow as a child node, while the workflow sleeps."""

import math
from functools import partial
from typing import Any

from celery_tsumugi.body.steps.replay import Replay
from celery_tsumugi.codec.digests import digest
from celery_tsumugi.codec.values import Stored
from celery_tsumugi.definition import binding
from celery_tsumugi.definition.registry import as_runnable, kind_of
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import transitions
from celery_tsumugi.engine.nodes.results import results_of
from celery_tsumugi.errors import (
    InvalidInputError,
    NonRecoverableError,
    StepFailedError,
    UnstorableValueError,
    ValueTooLargeError,
)
from celery_tsumugi.model import keys
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.names import is_id
from celery_tsumugi.model.outcomes import Suspended
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.states import NodeState


class FinalStepError(StepFailedError, NonRecoverableError):
    """Only a resume runs the step again: it may have had its effect, or was ended on purpose."""


def do(replay: Replay, name: str, target: Any, given: Args[...]) -> Any:
    attempt, record, key = replay.attempt, replay.stored.get(name), _key(name)
    if record and record.kind == "done" and record.value:
        return _rebuild(replay, target, Stored(record.value))
    child = _child(replay, name)
    if child and not child.finished:
        replay.halt_unless_running(may_ask=False)
        replay.halt(Suspended(children=[key]))
    if child and child.state in (NodeState.COMPLETED, NodeState.SKIPPED):
        result = attempt.commit(lambda draft, _: results_of(draft, [child])[0])
        if attempt.lost:
            replay.halt_unless_running()
        if not (record and record.kind == "done"):
            # A flow's or a canvas's result may be huge, so it stays where it is.
            own = result if kind_of(target) is Kind.TASK and isinstance(result, Stored) else None
            replay.store(name, "done", (own.text or "null") if own else None)
        return _rebuild(replay, target, result)
    replay.halt_unless_running()
    if child:
        message = f"step {name!r} failed: {child.error.text if child.error else child.state}"
        if attempt.commit(lambda draft, _: not transitions.may_restart(draft, child)):
            raise FinalStepError(message)
        if child.started_in == attempt.node.attempts:
            raise StepFailedError(message)
    value = _input_of(name, given) if as_runnable(target) else given
    try:
        job = binding.child_job(attempt.registry, key, target, value, {})
    except (UnstorableValueError, ValueTooLargeError) as error:
        replay.fail(error)
    if record is None:
        replay.store(name, "child")
    replay.halt(Suspended(children=[key], starts=[job]))


def ended_at(replay: Replay, name: str) -> float:
    child = _child(replay, name)
    return (child and child.finished and child.finished_at) or math.inf


def _child(replay: Replay, name: str) -> NodeRecord | None:
    """One read serves all that this pass waits for. If it is stale, the node wakes at once."""
    if (record := replay.stored.get(name)) is None:
        return None
    if record.kind != "child":
        return (replay.attempt.commit(partial(_read, [name])) or {}).get(name)
    with replay.attempt.lock:
        if replay.children is None:
            names = [each.name for each in replay.stored.values() if each.kind == "child"]
            replay.children = replay.attempt.commit(partial(_read, names)) or {}
    return replay.children.get(name)


def _read(names: list[str], draft: Draft, node: NodeRecord) -> dict[str, NodeRecord | None]:
    ids = {name: node.child_id(_key(name)) for name in names}
    draft.data.need(keys.node(node.run.id, child_id) for child_id in ids.values())
    return {name: draft.records.peek(node.run, child_id) for name, child_id in ids.items()}


def _rebuild(replay: Replay, target: Any, result: Any) -> Any:
    registry = replay.attempt.registry
    try:
        return registry.rebuild_result(registry.name_of(target), kind_of(target), result)
    except Exception as error:
        replay.fail(error)


def _key(step_name: str) -> str:
    return step_name if is_id(step_name) else f"step-{digest(step_name)[:16]}"


def _input_of(name: str, given: Args[...]) -> object:
    if given.kwargs or len(given.args) > 1:
        raise InvalidInputError(
            f"step {name!r}: a flow or a workflow takes one argument, its input"
        )
    return given.args[0] if given.args else None
