"""Checks and encodes the arguments of `Run.resume`, and tells what such a resume would do.

Checking calls the user's validators, so it comes before the commit, which may be tried many times.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

from kombu.exceptions import EncodeError

from celery_tsumugi.api import long_ids, previews
from celery_tsumugi.api.status import PlannedNode
from celery_tsumugi.codec import sizes, validation
from celery_tsumugi.codec.numbers import unrounded
from celery_tsumugi.codec.values import encode
from celery_tsumugi.definition import binding
from celery_tsumugi.definition.canvas import planning, serializing
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.definition.runnable import refusing_for_validators
from celery_tsumugi.engine.cluster import messages
from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import marks
from celery_tsumugi.engine.runs import resume
from celery_tsumugi.errors import (
    FlowNotFoundError,
    InvalidInputError,
    NodeNotFoundError,
    RunChangedError,
    UnstorableValueError,
)
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.jobs import Launch
from celery_tsumugi.model.names import Id, node_suggestion
from celery_tsumugi.model.options import NO_OPTIONS
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.runtime import Runtime

logger = logging.getLogger("celery_tsumugi")


class _Default(Enum):
    """None is an input like any other."""

    UNCHANGED = "unchanged"


UNCHANGED = _Default.UNCHANGED
MAX_MARKED = 200


@dataclass(frozen=True)
class Repair:
    from_node: str | None
    # By name: the task that its result was checked for, and that result.
    results: Mapping[str, tuple[str, str]]
    corrected: Launch | None

    @property
    def details(self) -> dict[str, Any]:
        complete = list(self.results) or None
        return {"from_node": self.from_node, "complete": complete, "input": bool(self.corrected)}

    def apply(self, draft: Draft, run: RunRecord) -> dict[str, resume.Work]:
        nodes = each(self.results, lambda name: _find(draft, run, name))
        marked = []
        for node, (name, (task, result)) in zip(nodes, self.results.items(), strict=True):
            if node.task != task:
                raise RunChangedError(f"node {name!r} was redone meanwhile, so nothing was done")
            marked.append((name, node, result))
        return resume.resume(draft, run, self.from_node, marked, self.corrected)


def prepare(
    runtime: Runtime,
    record: Callable[[Draft], RunRecord],
    from_node: Id | None,
    complete: Mapping[str, Any] | None,
    value: object,
) -> Repair:
    node_id = None if from_node is None else str(from_node)
    if not isinstance(complete, Mapping | None) or len(complete or ()) > MAX_MARKED:
        raise InvalidInputError(
            f"complete must be a dict of up to {MAX_MARKED} nodes' ids and their results, "
            "such as {'charge': 'ch_17'}"
        )
    given = {str(name): result for name, result in (complete or {}).items()}
    if not given and value is UNCHANGED:
        return Repair(node_id, {}, None)

    def read(draft: Draft) -> tuple[RunRecord, list[NodeRecord]]:
        resume.check(run := record(draft), node_id, has_marks=bool(given))
        nodes = each(given, lambda name: _find(draft, run, name))
        for name, node in zip(given, nodes, strict=True):
            marks.check(draft, node, name)
        return run, nodes

    run, nodes = runtime.read(read)
    if len({node.ref for node in nodes}) < len(nodes):
        raise InvalidInputError("complete names one node twice")
    results = {
        name: (node.task, _encode_result(runtime, name, node, given[name]))
        for name, node in zip(given, nodes, strict=True)
    }
    corrected = None if value is UNCHANGED else _launch(runtime.registry, run, value)
    return Repair(node_id, results, corrected)


def warn_of_unreached(run_id: str, plan: Mapping[str, resume.Work]) -> None:
    for node_id, work in plan.items():
        if work == "retry as is":
            logger.warning("Node %r of run %r %s.", node_id, run_id, previews.describe(work, None))


class _Planned(Exception):
    """Unwinds the rule, so that its draft is never committed."""


def preview(
    runtime: Runtime, record: Callable[[Draft], RunRecord], repair: Repair
) -> list[PlannedNode]:
    def rule(draft: Draft) -> list[PlannedNode]:
        run = record(draft)
        plan = repair.apply(draft, run)
        marked = dict(each(repair.results, lambda name: (name, _find(draft, run, name))))
        raise _Planned(previews.planned_nodes(draft, run, plan, marked))

    try:
        nodes = runtime.read(rule)
    except _Planned as planned:
        [nodes] = planned.args
    return nodes


def _find(draft: Draft, run: RunRecord, path: str) -> NodeRecord:
    name, _, below = path.partition("/")
    is_id = name.isprintable()
    node = draft.records.find(run, long_ids.stored_id(draft, run.id, name)) if is_id else None
    if node is None:
        hint = node_suggestion(name, run.shape.by_id)
        raise NodeNotFoundError(f"run {run.id!r} has no node {name!r}{hint}")
    if not below:
        return node
    if (child := draft.records.run(node.child_run) if node.child_run else None) is None:
        raise NodeNotFoundError(f"node {name!r} of run {run.id!r} has no subflow with {below!r}")
    return _find(draft, child, below)


def _result_hint(registry: Registry, node: NodeRecord) -> Any:
    """A task that this process lacks takes any result."""
    is_subflow = node.kind is Kind.SUBFLOW
    if runnable := (registry.runnables.get if is_subflow else registry.workflow)(node.task):
        return runnable.result_hint()
    signature = registry.signature(node.task) if node.kind is Kind.TASK else None
    return signature.returns if signature else Any


def _encode_result(runtime: Runtime, name: str, node: NodeRecord, given: object) -> str:
    registry, what = runtime.registry, f"the result of {name!r}"
    limit, hint = registry.settings.max_value_size, _result_hint(registry, node)
    value = given = sizes.check_size(given, limit, what)
    if validation.is_checkable(hint):
        with refusing_for_validators(what):
            value = validation.validate(given, hint, what)
    # Where the converted value cannot be stored, as a URL cannot, the given one stands for it.
    with suppress(UnstorableValueError):
        return _dump(runtime, node, value, what)
    return _dump(runtime, node, given, what)


def _dump(runtime: Runtime, node: NodeRecord, value: object, what: str) -> str:
    registry, limit = runtime.registry, runtime.registry.settings.max_value_size
    if not node.is_canvas_task:
        return encode(unrounded(value), limit, what)
    options = messages.celery_options(runtime.definitions, node)
    serializer = planning.serializer_of(registry, node.task, options)
    try:
        return serializing.dumps(unrounded(value), serializer, limit, what)
    except EncodeError as error:
        raise UnstorableValueError(f"{what} cannot be serialized: {error}") from error


def _launch(registry: Registry, run: RunRecord, value: object) -> Launch:
    if run.shape.has_canvas and not run.shape.is_flow:
        raise InvalidInputError(
            f"run {run.id!r} is a canvas, whose arguments are in its signatures; start a new one, "
            "or give its failed task a result with complete="
        )
    runnable = registry.runnables.get(run.flow)
    if runnable and runnable.shape.is_flow == run.shape.is_flow:
        return binding.launch_runnable(
            registry, runnable, runnable.validate(value), group=run.group
        )
    is_remote_task = isinstance(value, Args) and not run.shape.input
    if runnable or run.shape.is_flow or not (registry.task(run.flow) or is_remote_task):
        raise FlowNotFoundError(
            f"this process does not define {run.flow!r}, so it cannot check a new input for it "
            "(for a task of another worker, give Args(...))"
        )
    arguments = binding.task_input(registry, run.flow, value)
    return binding.launch_task(registry, run.flow, arguments, NO_OPTIONS)
