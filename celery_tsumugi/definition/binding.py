"""Binds a task or a flow to its input, which gives a `Job` for a node or a `Launch` for a run.

The input is checked and encoded here, option functions are called, and the queue is chosen. The
result is plain data, so a worker that lacks the code can still send the node again.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from celery import Signature

from celery_tsumugi.codec.sizes import check_size, too_large
from celery_tsumugi.codec.values import encode
from celery_tsumugi.definition.canvas import planning
from celery_tsumugi.definition.canvas.planning import Planner
from celery_tsumugi.definition.registry import Registry, is_flow, is_signature, kind_of
from celery_tsumugi.definition.runnable import Runnable, refusing, refusing_for_validators
from celery_tsumugi.engine.limits import lanes
from celery_tsumugi.errors import InvalidInputError
from celery_tsumugi.model.args import Args, encode_payload
from celery_tsumugi.model.jobs import Job, Launch
from celery_tsumugi.model.names import check_seconds
from celery_tsumugi.model.options import NO_OPTIONS, CheckedOptions, check_option, check_options
from celery_tsumugi.model.shape import Kind, Shape

# A backoff function that no worker can look up is stored as its first values.
_BACKOFF_TABLE = 100


def flow_job(
    registry: Registry,
    name: str,
    kind: Kind,
    value: object,
    options: CheckedOptions,
    callback_args: Sequence[object],
) -> Job:
    """Binds a node of a flow. The job omits constant options, which the flow's shape holds."""
    runnable = registry.runnables.get(name) if kind is Kind.SUBFLOW else registry.workflow(name)
    if runnable:
        value = runnable.validate(value)
    if kind is Kind.SUBFLOW:
        return Job(_input_payload(registry, name, value))
    job = _task_job(registry, name, value, options, callback_args)
    if runnable and (group := runnable.group_of(value)) is not None:
        return job._replace(group_lane=lanes.group(name, group, runnable.group_concurrency))
    return job


def child_job(
    registry: Registry, key: str, target: object, value: object, options: Mapping[str, Any]
) -> Job:
    """Binds a spawned child, or the child of a step. The job holds all of its options."""
    with refusing(InvalidInputError, f"child {key!r}"):
        registry.check_target(target)
        checked = check_options(options)
        if options and kind_of(target) is Kind.SUBFLOW:
            raise ValueError("it is a run of its own, which takes no node options")
    if is_signature(target):
        job = canvas_job(registry, target, value, checked, ())
        return job._replace(key=key, options={"delay": checked.values.get("delay")})
    name, kind = registry.name_of(target), kind_of(target)
    job = flow_job(registry, name, kind, value, checked, ())
    job = job._replace(key=key, task=name, kind=kind if kind is Kind.SUBFLOW else None)
    return _with_own_options(registry, name, job, checked)


def canvas_job(
    registry: Registry,
    sig: Signature,
    value: object,
    options: CheckedOptions,
    callback_args: Sequence[object],
) -> Job:
    """Binds a canvas that is a node, a child or a step. One payload holds all of it."""
    planner = Planner(registry, task_options(registry, value, options, callback_args), paged=False)
    given = options.values.get("celery_options") or {}
    with planning.storing():
        steps, _ = planning.unfold(registry, sig, as_arguments("the canvas", value), given)
        job = planner.root([steps])
    if job.size > (limit := registry.settings.max_value_size):
        raise too_large("the canvas", limit, job.size)
    return job


def task_options(
    registry: Registry, value: object, options: CheckedOptions, callback_args: Sequence[object]
) -> dict[str, Any]:
    """Gives what each task of a canvas takes from its options. A `delay` is for the whole."""
    given = callback_args or [value]
    computed = {
        option: _checked("the canvas", option, _call("the canvas", option, function, given))
        for option, function in options.functions.items()
        if option != "backoff"
    }
    values = dict(_with_own_options(registry, "", Job("", options=computed), options).options or {})
    if queue := computed.get("queue") or options.values.get("queue"):
        values["queue"] = queue
    return {k: v for k, v in values.items() if k not in ("delay", "celery_options")}


def launch_runnable(
    registry: Registry,
    runnable: Runnable[Any, Any],
    value: object,
    options: CheckedOptions = NO_OPTIONS,
    group: str | None = None,
) -> Launch:
    """``value`` has been validated."""
    name = runnable.name
    what = f"the input of {name!r}"
    text = encode(value, registry.settings.max_value_size, what, validated=_is_typed(runnable))
    job = None if is_flow(runnable) else _root_job(registry, name, value, options)
    return Launch(
        runnable.shape,
        text,
        job,
        deadline=runnable.deadline,
        keep=runnable.keep,
        group=group or runnable.group_of(value),
        group_concurrency=runnable.group_concurrency,
        defined_tags=runnable.tags_of(value),
    )


def launch_task(registry: Registry, name: str, value: object, options: CheckedOptions) -> Launch:
    # The payload is the input; readers take it from there.
    return Launch(Shape.single(name), "", _root_job(registry, name, value, options))


def _root_job(registry: Registry, name: str, value: object, options: CheckedOptions) -> Job:
    return _with_own_options(registry, name, _task_job(registry, name, value, options, ()), options)


def _task_job(
    registry: Registry,
    name: str,
    value: object,
    options: CheckedOptions,
    callback_args: Sequence[object],
) -> Job:
    signature = registry.signature(name)
    if registry.workflow(name):
        arguments: Args[...] = Args(value)
        payload = _input_payload(registry, name, value)
    else:
        arguments = as_arguments(f"task {name!r}", value)
        if signature:
            signature.check(arguments)
        names = signature.positional if signature else ()
        what = f"the payload of {name!r}"
        payload = encode_payload(arguments, names, registry.settings.max_value_size, what)

    merged = options.over(registry.options(name))
    computed = {}
    for option, function in merged.functions.items():
        if option == "backoff":
            continue
        own = option in options.functions
        if not own and signature and (named := _named(function, signature.by_name(arguments))):
            result = function(**named)
        elif callback_args and (own or not registry.workflow(name)):
            result = _call(name, option, function, callback_args)
        else:
            result = _call(name, option, function, [value])
        computed[option] = _checked(name, option, result)
    queue = computed.pop("queue", None) or merged.values.get("queue")
    return Job(payload, registry.queue_of(name, arguments, queue), computed or None)


def options_from_payload(
    registry: Registry, name: str, functions: Mapping[str, Callable[..., Any]], payload: str
) -> dict[str, Any]:
    """Calls option functions for a stored payload, on behalf of a process that lacked them."""
    workflow, signature = registry.workflow(name), registry.signature(name)
    try:
        args, kwargs = registry.arguments(name, payload)
        value = workflow.restore_input(*args, *kwargs.values()) if workflow else None
    except InvalidInputError:
        # The attempt will refuse it too, and knows what follows from that.
        return {}
    by_name = signature.by_name(Args(*args, **kwargs)) if signature else {}
    computed = {}
    for option, function in functions.items():
        if workflow:
            computed[option] = _checked(name, option, function(value))
        elif named := _named(function, by_name):
            computed[option] = _checked(name, option, function(**named))
    return computed


def _checked(task: str, option: str, value: object) -> Any:
    with refusing(InvalidInputError, f"the {option} function of {task!r} gave a bad value"):
        return check_option(option, value)


def _call(task: str, option: str, function: Callable[..., Any], given: Sequence[object]) -> Any:
    try:
        inspect.signature(function).bind(*given)
    except TypeError:
        wanted = {1: "(input)", 2: "(i, d)", 3: "(item, i, d)"}[len(given)]
        raise InvalidInputError(
            f"here the {option} function of {task!r} must take {wanted}; "
            "a performer's may instead name parameters of its task"
        ) from None
    return function(*given)


def _named(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the task's arguments that the function asks for, or None if it wants others."""
    names = inspect.signature(function).parameters.keys()
    return {name: arguments[name] for name in names} if names <= arguments.keys() else None


def as_arguments(what: str, value: object) -> Args[...]:
    if isinstance(value, Args):
        return value
    if value is None:
        return Args()
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return Args(**value)
    # Not the value itself, which `argsrepr` may be there to hide.
    raise InvalidInputError(
        f"the input of {what} must be Args(...) or a dict of keyword arguments, "
        f"not a value of type {type(value).__name__}"
    )


def _is_typed(runnable: Runnable[Any, Any] | None) -> bool:
    return runnable is not None and runnable.input_type is not Any


def _input_payload(registry: Registry, name: str, value: object) -> str:
    limit, typed = registry.settings.max_value_size, _is_typed(registry.runnables.get(name))
    return encode_payload(Args(value), ["input"], limit, f"the input of {name!r}", validated=typed)


def _with_own_options(registry: Registry, name: str, job: Job, options: CheckedOptions) -> Job:
    values = {**options.values, **(job.options or {})}
    values.pop("queue", None)
    if backoff := options.functions.get("backoff"):
        attempts = options.over(registry.options(name)).values.get("max_attempts", _BACKOFF_TABLE)
        numbers = range(1, max(2, min(attempts, _BACKOFF_TABLE)))
        with refusing(InvalidInputError, name):
            table = [check_seconds(backoff(n), "a backoff", zero=True) for n in numbers]
        values["backoff"] = {"table": table}
    return job._replace(options=values or None)


def task_input(registry: Registry, name: str, value: object) -> object:
    """A list or a dict is taken for JSON, which lacks the types that the task asks for."""
    if isinstance(value, Args) or (signature := registry.signature(name)) is None:
        return value
    limit = registry.settings.max_value_size
    if isinstance(value, list):
        check_size(value, limit, f"the input of {name!r}")
        with refusing_for_validators(f"the input of task {name!r}"):
            return signature.convert(Args(*value), limit)
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        with refusing_for_validators(f"the input of task {name!r}"):
            return signature.convert(Args(**value), limit).kwargs
    if value is not None:
        raise InvalidInputError(
            f"the input of task {name!r} must be Args(...), a list of arguments or a dict of "
            f"named ones, not a value of type {type(value).__name__}"
        )
    return None
