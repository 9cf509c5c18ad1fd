"""Runs a step that is a task or a flow as a child node, while the workflow is suspended."""

from functools import partial
from typing import Any

from celery_tsumugi.body.steps.replay import Replay
from celery_tsumugi.codec.digests import digest
from celery_tsumugi.codec.values import Stored
from celery_tsumugi.definition import binding
from celery_tsumugi.definition.registry import as_runnable, is_flow
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import transitions
from celery_tsumugi.engine.nodes.results import results_of
from celery_tsumugi.errors import InvalidInputError, NonRecoverableError, StepFailedError
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.names import is_id
from celery_tsumugi.model.outcomes import Suspended
from celery_tsumugi.model.records import NodeRecord, StepRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.states import NodeState


class FinalStepError(StepFailedError, NonRecoverableError):
    """Only a resume runs the step again: it may have had its effect, or was ended on purpose."""


def _child_key(step_name: str) -> str:
    return step_name if is_id(step_name) else f"step-{digest(step_name)[:16]}"


def run_as_child(
    replay: Replay, name: str, record: StepRecord | None, target: Any, given: Args[...]
) -> Any:
    attempt, registry, key = replay.attempt, replay.attempt.registry, _child_key(name)
    kind = Kind.SUBFLOW if is_flow(target) else Kind.TASK
    rebuild = partial(registry.rebuild_result, registry.name_of(target), kind)
    if record and record.kind == "done" and record.value:
        return rebuild(Stored(record.value))
    result: Any
    child, result = attempt.commit(partial(_read_child, key)) or (None, None)
    if child and child.state is NodeState.COMPLETED:
        # A flow's result may be a huge fan-out, so it stays where it is.
        copy = None if kind is Kind.SUBFLOW else result.text or "null"
        if not (record and record.kind == "done"):
            replay.store(name, "done", copy)
        return rebuild(result)
    replay.halt_unless_running()
    if child and not child.finished:
        replay.halt(Suspended(children=[key]))
    if child:
        message = f"step {name!r} failed: {child.error.text if child.error else child.state}"
        if attempt.commit(lambda draft, _: not transitions.may_restart(draft, child)):
            raise FinalStepError(message)
        if child.started_in == attempt.node.attempts:
            raise StepFailedError(message)
    value = _input_of(name, given) if as_runnable(target) else given
    job = binding.child_job(registry, key, target, value, {})
    if record is None:
        replay.store(name, "child")
    replay.halt(Suspended(children=[key], starts=[job]))


def _input_of(name: str, given: Args[...]) -> object:
    if given.kwargs or len(given.args) > 1:
        raise InvalidInputError(
            f"step {name!r}: a flow or a workflow takes one argument, its input"
        )
    return given.args[0] if given.args else None


def _read_child(key: str, draft: Draft, node: NodeRecord) -> tuple[NodeRecord | None, Any]:
    child_id = f"{node.id}:{key}"
    child = draft.records.find(node.run, child_id)
    return child, results_of(draft, [child])[0] if child else None
