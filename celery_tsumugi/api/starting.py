"""Starts a run, for `Tsumugi.start` and the `start` of flows and workflows.

Checking the call is apart from storing the run, so that `start_on_commit` can refuse a bad call at
once and store the run later.
"""

import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from datetime import datetime
from functools import partial
from typing import Any, Literal, TypedDict

from celery import Signature

from celery_tsumugi import telemetry
from celery_tsumugi.api import acting
from celery_tsumugi.api.run import Run
from celery_tsumugi.broker import context_headers, isolation, sampling
from celery_tsumugi.definition import binding
from celery_tsumugi.definition.canvas import planning
from celery_tsumugi.definition.registry import Registry, as_runnable, is_flow, is_signature
from celery_tsumugi.definition.runnable import refusing
from celery_tsumugi.engine.canvas import plans
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.runs import lifecycle
from celery_tsumugi.engine.runs.actions import Action
from celery_tsumugi.errors import FlowNotFoundError, InvalidInputError, RunAlreadyExistsError
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.canvas import Piece
from celery_tsumugi.model.celery_options import check_headers
from celery_tsumugi.model.jobs import Launch
from celery_tsumugi.model.names import (
    Duration,
    Id,
    check_id,
    check_name,
    check_seconds,
    check_text,
    check_time,
    suggestion,
)
from celery_tsumugi.model.options import CheckedOptions, NodeOptions, check_option, check_options
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.model.tags import check_tags
from celery_tsumugi.runtime import Runtime


class _RunStart(TypedDict, total=False):
    id: Id | None
    deadline: Duration | None
    at: datetime | None
    group: Id | None
    headers: Mapping[str, Any] | None
    tags: Mapping[str, object] | None
    if_exists: Literal["return", "raise"]


class FlowStart(_RunStart, total=False):
    delay: Duration | None
    priority: int


class NodeStart(_RunStart, NodeOptions, total=False):
    """A workflow or a task takes node options too."""


class CanvasStart(NodeStart, total=False):
    name: str | None


def prepare(
    runtime: Runtime, target: Any, value: object, options: Mapping[str, Any]
) -> Callable[[], Run[Any]]:
    """Checks the call, and returns the function that stores the run."""
    if is_signature(target):
        return _prepare_canvas(runtime, target, value, dict(options))
    registry = runtime.registry
    target = _resolve(registry, target, value)
    name = registry.name_of(target)
    with refusing(InvalidInputError, f"cannot start {name!r}"):
        local_id, must_create, overrides, node_options = _check(options, is_flow(target))
    if runnable := as_runnable(target):
        value = runnable.validate(value)
        launch = binding.launch_runnable(
            registry, runnable, value, node_options, overrides.get("group")
        )
    else:
        launch = binding.launch_task(
            registry, name, binding.task_input(registry, name, value), node_options
        )
    launch = launch._replace(**overrides)
    return partial(
        start, runtime, f"{name}:{local_id}", launch, must_create, action=acting.action("start", "")
    )


def _prepare_canvas(
    runtime: Runtime, sig: Signature, value: object, options: dict[str, Any]
) -> Callable[[], Run[Any]]:
    registry = runtime.registry
    name, given = options.pop("name", None), options.pop("celery_options", None) or {}
    with refusing(InvalidInputError, "cannot start the canvas"):
        local_id, must_create, overrides, node_options = _check(options, False)
        name = name if name is None else check_name(name, "name")
        if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
            raise ValueError("celery_options must be a dict of options for apply_async")
    arguments = binding.as_arguments("the canvas", Args(*value) if type(value) is list else value)
    for_tasks = binding.task_options(registry, value, node_options, ())
    with planning.storing():
        steps, result = planning.unfold(registry, sig, arguments, given)
        launch, pieces = planning.launch(registry, steps, result, name, for_tasks)
    run_id, launch = f"{launch.shape.name}:{local_id}", launch._replace(**overrides)
    return partial(start, runtime, run_id, launch, must_create, pieces, acting.action("start", ""))


def _check(
    options: Mapping[str, Any], for_flow: bool
) -> tuple[str, bool, dict[str, Any], CheckedOptions]:
    """Gives the run's id, whether it must be new, the fields of its launch and the node options."""
    rest = dict(options)
    given = {key: rest.pop(key, None) for key in FlowStart.__annotations__}
    known = (FlowStart if for_flow else NodeStart).__annotations__
    for option in rest.keys() - known.keys():
        if option in NodeOptions.__annotations__:
            raise ValueError(f"a flow takes no node options; give {option} to its nodes")
        hint = suggestion(option, known)
        raise ValueError(f"unknown option {option!r} (the input is one argument){hint}")
    node_options = check_options(rest)
    local_id = new_id() if given["id"] is None else check_id(given["id"], "id")
    if given["if_exists"] not in (None, "return", "raise"):
        raise ValueError(f"if_exists must be 'return' or 'raise', not {given['if_exists']!r}")
    return local_id, given["if_exists"] == "raise", _overrides(given), node_options


def new_id() -> str:
    return secrets.token_hex(10)


def _resolve(registry: Registry, target: Any, value: object) -> Any:
    with refusing(InvalidInputError):
        registry.check_target(target)
    if not isinstance(target, str):
        return target
    if target in registry.runnables:
        return registry.runnables[target]
    # Only `Args` tells a remote task from a misspelt flow.
    if registry.task(target) is None and not isinstance(value, Args):
        raise FlowNotFoundError(
            f"no flow, workflow or task {target!r}{suggestion(target, registry.runnables)} "
            "(to start a task of another worker by name, give its input as Args(...))"
        )
    return target


def _overrides(given: Mapping[str, Any]) -> dict[str, Any]:
    if given["delay"] is not None and given["at"] is not None:
        raise ValueError("give delay or at, not both")
    checks: dict[str, Callable[[Any, str], Any]] = {
        "deadline": check_seconds,
        "delay": lambda value, what: check_seconds(value, what, zero=True),
        "at": check_time,
        "group": check_text,
        "priority": lambda value, what: check_option(what, value),
        "headers": check_headers,
        "tags": check_tags,
    }
    return {key: check(given[key], key) for key, check in checks.items() if given[key] is not None}


def start(
    runtime: Runtime,
    run_id: str,
    launch: Launch,
    must_create: bool,
    pieces: Sequence[Piece] = (),
    action: Action | None = None,
) -> Run[Any]:
    """``pieces`` are those of a canvas's plan. The last goes with the commit that makes the run."""
    plan = launch.plan or ""

    def stage(number: int, draft: Draft) -> bool:
        if not number and (run := draft.records.run(run_id)) and not run.deleting:
            return False
        plans.stage(draft, plan, run_id, pieces[number], is_first=not number)
        return True

    def rule(draft: Draft) -> RunRecord:
        run = lifecycle.start_once(draft, run_id, launch)
        if pieces and run.nonce == draft.nonce:
            plans.adopt(draft, run, pieces[-1], was_staged=len(pieces) > 1)
        return run

    for number in range(len(pieces) - 1):
        if not runtime.read(partial(stage, number)):
            break
    app, name, tracing = runtime.registry.app, launch.shape.name, telemetry.tracing()
    given = launch.headers or {}
    with (
        isolation.starting(run_id),
        tracing.starting(name, run_id, given) if tracing else nullcontext(given) as headers,
    ):
        # Each message of our own trace has a span of its own, which must not be overwritten.
        traced = [key for key, value in headers.items() if given.get(key) != value]
        context = sampling.context_of_caller(app, is_sent=runtime.has_workers, without=traced)
        launch = launch._replace(headers=context_headers.join(headers, context) or None)
        run = create(runtime, rule, action or acting.action("start", ""))
        if must_create and not run.created:
            raise RunAlreadyExistsError(f"run {run_id!r} already exists; use another id")
        return run


def create(runtime: Runtime, start: Callable[[Draft], RunRecord], action: Action) -> Run[Any]:
    """Commits ``start``, which returns the new run or the one that already has its id."""

    def rule(draft: Draft) -> tuple[RunRecord, bool]:
        run = start(draft)
        if run.nonce == draft.nonce:
            acting.note_in_run(draft, action._replace(subject=run.id))
        return run, run.nonce == draft.nonce

    record, created = runtime.change(rule)
    # An expired run of this id is in the way, and each try deletes more of it.
    while record.deleting:
        record, created = runtime.change(rule)
    if created:
        acting.log(action._replace(subject=record.id))
    return Run(runtime, record, created=created)


def on_commit(start: Callable[[], object], using: str | None) -> None:
    from django.db import transaction

    transaction.on_commit(start, using=using)
