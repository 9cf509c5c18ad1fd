"""Starts a run, for `Tsumugi.start` and the `start` of flows and workflows.

Checking the call is apart from storing the run, so that `start_on_commit` can refuse a bad call at
once and store the run later.
"""

import json
import secrets
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, Literal, TypedDict

from celery.app.task import Context as CeleryRequest

from celery_tsumugi import telemetry
from celery_tsumugi.api.run import Run
from celery_tsumugi.broker import tenants
from celery_tsumugi.codec import sizes
from celery_tsumugi.definition import binding
from celery_tsumugi.definition.registry import Registry, as_runnable, is_flow
from celery_tsumugi.definition.runnable import refusing
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.runs import lifecycle
from celery_tsumugi.errors import FlowNotFoundError, InvalidInputError, RunAlreadyExistsError
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.jobs import Launch
from celery_tsumugi.model.names import (
    Duration,
    Id,
    check_id,
    check_seconds,
    check_text,
    check_time,
    suggestion,
)
from celery_tsumugi.model.options import NodeOptions, check_option, check_options
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.runtime import Runtime

_MAX_HEADERS = 16_384
_CELERY_HEADERS = {*vars(CeleryRequest), "task", "lang", "argsrepr", "kwargsrepr", "compression"}


class _RunStart(TypedDict, total=False):
    id: Id | None
    deadline: Duration | None
    at: datetime | None
    group: Id | None
    headers: Mapping[str, Any] | None
    if_exists: Literal["return", "raise"]


class FlowStart(_RunStart, total=False):
    delay: Duration | None
    priority: int


class NodeStart(_RunStart, NodeOptions, total=False):
    """A workflow or a task takes node options too."""


def prepare(
    runtime: Runtime, target: Any, value: object, options: Mapping[str, Any]
) -> Callable[[], Run[Any]]:
    """Checks the call, and returns the function that stores the run."""
    registry = runtime.registry
    target = _resolve(registry, target, value)
    name = registry.name_of(target)
    rest = dict(options)
    given = {key: rest.pop(key, None) for key in FlowStart.__annotations__}
    with refusing(InvalidInputError, f"cannot start {name!r}"):
        known = (FlowStart if is_flow(target) else NodeStart).__annotations__
        for option in rest.keys() - known.keys():
            if option in NodeOptions.__annotations__:
                raise ValueError(f"a flow takes no node options; give {option} to its nodes")
            hint = suggestion(option, known)
            raise ValueError(f"unknown option {option!r} (the input is one argument){hint}")
        node_options = check_options(rest)
        local_id = secrets.token_hex(10) if given["id"] is None else check_id(given["id"], "id")
        if given["if_exists"] not in (None, "return", "raise"):
            raise ValueError(f"if_exists must be 'return' or 'raise', not {given['if_exists']!r}")
        overrides = _overrides(given)
    if runnable := as_runnable(target):
        value = runnable.validate(value)
        launch = binding.launch_runnable(
            registry, runnable, value, node_options, overrides.get("group")
        )
    else:
        launch = binding.launch_task(
            registry, name, _task_input(registry, name, value), node_options
        )
    launch = replace(launch, **overrides)
    return partial(_start, runtime, f"{name}:{local_id}", launch, given["if_exists"] == "raise")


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


def _task_input(registry: Registry, name: str, value: object) -> object:
    """A list or a dict is taken for JSON, which lacks the types that the task asks for."""
    if isinstance(value, Args) or (signature := registry.signature(name)) is None:
        return value
    limit = registry.settings.max_value_size
    if isinstance(value, list):
        sizes.check_size(value, limit, f"the input of {name!r}")
        return signature.convert(Args(*value), limit)
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return signature.convert(Args(**value), limit).kwargs
    if value is not None:
        raise InvalidInputError(
            f"the input of task {name!r} must be Args(...), a list of arguments or a dict of "
            f"named ones, not a value of type {type(value).__name__}"
        )
    return None


def _overrides(given: Mapping[str, Any]) -> dict[str, Any]:
    if given["delay"] is not None and given["at"] is not None:
        raise ValueError("give delay or at, not both")
    checks: dict[str, Callable[[Any, str], Any]] = {
        "deadline": check_seconds,
        "delay": lambda value, what: check_seconds(value, what, zero=True),
        "at": check_time,
        "group": check_text,
        "priority": lambda value, what: check_option(what, value),
        "headers": _check_headers,
    }
    return {key: check(given[key], key) for key, check in checks.items() if given[key] is not None}


def _check_headers(headers: object, what: str) -> dict[str, Any] | None:
    if not isinstance(headers, Mapping) or not all(isinstance(name, str) for name in headers):
        raise ValueError(f"{what} must be a dict with string keys")
    if taken := headers.keys() & _CELERY_HEADERS:
        raise ValueError(f"the header {min(taken)!r} is Celery's own; choose another name")
    too_large = f"{what} may take at most {_MAX_HEADERS} bytes; put data in the input"
    try:
        text = json.dumps(sizes.SizeCounter(_MAX_HEADERS).add(dict(headers)), allow_nan=False)
    except sizes.OverLimitError:
        raise ValueError(too_large) from None
    except TypeError as error:
        raise ValueError(f"{what} may hold only JSON's types: {error}") from None
    if len(text) > _MAX_HEADERS:
        raise ValueError(too_large)
    return json.loads(text) or None


def _start(runtime: Runtime, run_id: str, launch: Launch, must_create: bool) -> Run[Any]:
    app, name, tracing = runtime.registry.app, launch.shape.name, telemetry.tracing()
    with (
        tenants.starting(app, name, run_id, launch.headers) as headers,
        tracing.starting(name, run_id, headers) if tracing else nullcontext(headers) as headers,
    ):
        launch = replace(launch, headers=headers)
        run = create(runtime, lambda draft: lifecycle.start_once(draft, run_id, launch))
        if must_create and not run.created:
            raise RunAlreadyExistsError(f"run {run_id!r} already exists; use another id")
        return run


def create(runtime: Runtime, start: Callable[[Draft], RunRecord]) -> Run[Any]:
    """Commits ``start``, which returns the new run or the one that already has its id."""

    def rule(draft: Draft) -> tuple[RunRecord, bool]:
        run = start(draft)
        return run, run.nonce == draft.nonce

    record, created = runtime.change(rule)
    # An expired run of this id is in the way, and each try deletes more of it.
    while record.deleting:
        record, created = runtime.change(rule)
    return Run(runtime, record, created=created)


def on_commit(start: Callable[[], object], using: str | None) -> None:
    from django.db import transaction

    transaction.on_commit(start, using=using)
