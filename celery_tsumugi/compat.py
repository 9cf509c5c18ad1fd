"""Every private name of Celery, its libraries and asyncio that we use, and every patch on one.

Each function says why no public way serves. Where versions differ, it looks for the feature and
never at a version number. `check` refuses a later Celery that lacks something, so that a new name
here needs a row in `_ATTRIBUTES` or `_MENTIONS`. A test keeps such names out of all other modules.
"""

import asyncio
import inspect
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial, wraps
from pkgutil import resolve_name
from traceback import walk_tb
from types import CellType
from typing import Any, Literal, NamedTuple, Protocol

from billiard import current_process, einfo
from billiard import pool as billiard_pool
from celery import Celery, Task, _state, canvas, current_app, states
from celery.app import routes, trace, utils
from celery.backends.base import Backend
from celery.concurrency import solo, thread
from celery.exceptions import TimeLimitExceeded
from celery.local import PromiseProxy, Proxy
from celery.result import AsyncResult
from celery.utils.imports import symbol_by_name
from celery.worker import control, request, state, strategy
from kombu import Connection
from kombu.transport import virtual

from celery_tsumugi.errors import ConfigurationError

Function = Callable[..., Any]
# Celery's function that runs one message: it takes a task id, args, kwargs and the request.
Tracer = Callable[..., Any]

_ATTRIBUTES = (
    "billiard.einfo:ExceptionInfo",
    "billiard.einfo:ExceptionWithTraceback",
    "billiard.pool:Worker",
    "billiard.pool:mem_rss",
    "celery._state:_on_app_finalizers",
    "celery.app.base:Celery._get_backend",
    "celery.app.base:Celery._task_from_fun",
    "celery.app.routes:MapRoute",
    "celery.app.task:Task._get_exec_options",
    "celery.app.trace:LOG_RECEIVED",
    "celery.app.trace:TraceInfo",
    "celery.app.trace:build_tracer",
    "celery.app.trace:trace_ok_t.info",
    "celery.app.trace:trace_ok_t.retstr",
    "celery.app.utils:HIDDEN_SETTINGS",
    "celery.backends.base:Backend._call_task_errbacks",
    "celery.backends.redis:RedisBackend._create_client",
    "celery.backends.redis:RedisBackend._transport_options",
    "celery.concurrency.prefork:TaskPool",
    "celery.canvas:Signature._merge",
    "celery.canvas:_basemap.apply_async",
    "celery.canvas:_chain.apply_async",
    "celery.canvas:group._freeze_group_tasks",
    "celery.local:PromiseProxy.__evaluated__",
    "celery.local:Proxy._Proxy__args",
    "celery.local:Proxy._Proxy__kwargs",
    "celery.local:Proxy._Proxy__local",
    "celery.local:Proxy._get_current_object",
    "celery.worker.consumer:Consumer.reset_rate_limits",
    "celery.worker.control:Panel.data",
    "celery.worker.control:_find_requests_by_id",
    "celery.worker.state:revoked",
    "celery.worker.strategy:logger",
    "celery.worker.consumer:Consumer.update_strategies",
    "celery.worker.request:Request._already_cancelled",
    "celery.worker.request:Request._already_revoked",
    "celery.worker.request:Request._announce_cancelled",
    "celery.worker.request:Request._announce_revoked",
    "celery.worker.state:active_requests",
    "celery.worker.state:reserved_requests",
    "celery.worker.state:task_ready",
    "kombu:Connection._info",
    "kombu.transport.redis:Channel.conn_or_acquire",
    "kombu.transport.redis:QoS.restore_unacked",
    "kombu.transport.virtual:Channel._size",
    "kombu.transport.virtual.exchange:STANDARD_EXCHANGE_TYPES",
)
# Names that only instances or closures have, by a function of Celery's whose code uses them.
_MENTIONS = {
    "billiard.pool:Worker.workloop": ["maxtasks", "max_memory_per_child"],
    "celery.app.autoretry:add_autoretry_behaviour": ["_orig_run"],
    "celery.app.base:Celery.tasks.func": ["_tasks"],
    "celery.app.task:Task.apply_async": ["__header__"],
    "celery.app.trace:trace_task": ["__trace__"],
    "celery.worker.consumer:Consumer.reset_rate_limits": ["task_buckets"],
    "celery.worker.request:Request.args.fget": ["_args"],
    "celery.worker.request:Request.kwargs.fget": ["_kwargs"],
}
_PYDANTIC_MENTIONS = {"celery.app.base:pydantic_wrapper": ["task_fun", "context", "dump_kwargs"]}
_CANCEL_NAMES = "cancel_active_requests", "cancel_all_unacked_requests"


def check() -> None:
    """Raises `ConfigurationError` unless the installed libraries have all that we use."""
    missing = [path for path in _ATTRIBUTES if _find(path) is None]
    has_pydantic_tasks = any("pydantic" in _names_in(method) for method in vars(Celery).values())
    for path, names in (_MENTIONS | (_PYDANTIC_MENTIONS if has_pydantic_tasks else {})).items():
        if not _is_replaced(function := _find(path)):
            missing += [f"{name} in {path}" for name in names if name not in _names_in(function)]
    cancels = (_find(f"celery.worker.consumer:Consumer.{name}") for name in _CANCEL_NAMES)
    if _find("celery.worker.worker:WorkController.wait_for_soft_shutdown") and not any(cancels):
        missing.append(f"Consumer.{_CANCEL_NAMES[0]}")
    if missing:
        raise ConfigurationError(
            f"celery-tsumugi cannot work with the installed Celery, which lacks "
            f"{', '.join(missing)}. Upgrade celery-tsumugi, or install an earlier Celery."
        )


def _find(path: str) -> Any:
    try:
        return resolve_name(path)
    except (ImportError, AttributeError):
        return None


def _is_replaced(function: Any) -> bool:
    """Whether another library, such as a monitoring agent, has hidden Celery's own code."""
    if function is None:
        return False
    return not getattr(inspect.unwrap(function), "__module__", "").startswith(
        ("celery.", "billiard.")
    )


def _names_in(function: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (*code.co_names, *code.co_varnames, *code.co_cellvars) if code else ()


# Apps.


def running_app() -> Celery:
    """``current_app`` is a proxy, which cannot be compared by identity."""
    return current_app._get_current_object()


def registered_tasks(app: Celery) -> dict[str, Task]:
    """``app.tasks`` would finalize the app, which may not be configured yet."""
    tasks: dict[str, Task] = app._tasks
    return tasks


def check_task_functions(app: Celery, check: Callable[[Any], None]) -> None:
    """Shows ``check`` each function that is to become a task. Celery has no hook that can refuse.

    ``@app.task`` is checked at once. ``@shared_task`` reaches an app only when that is finalized.
    """
    task = app.task

    def checked(make_task: Function, fun: Any, *args: Any, **options: Any) -> Any:
        check(fun)
        return make_task(fun, *args, **options)

    def checked_task(*args: Any, **options: Any) -> Any:
        return checked(task, *args, **options) if args else partial(checked, task(**options))

    app.task = checked_task
    app._task_from_fun = partial(checked, app._task_from_fun)


def has_static_routes(app: Celery) -> bool:
    """Whether no router is a function of the user's. Celery tells only by the routers' class."""
    return all(type(router) is routes.MapRoute for router in app.amqp.router.routes)


def hide_setting(name: str) -> None:
    """Masks it in ``celery report`` and ``inspect conf``, whose list of secrets is a constant."""
    if not utils.HIDDEN_SETTINGS.search(name):
        utils.HIDDEN_SETTINGS = re.compile(f"{utils.HIDDEN_SETTINGS.pattern}|{name}", re.IGNORECASE)


def wrap_send_task(wrap: Callable[[Function], Function]) -> None:
    """An ``apply_async`` override may drop any option and use any app. Only the class sees all."""
    Celery.send_task = wraps(Celery.send_task)(wrap(Celery.send_task))


# Tasks.


def exec_options(task: Task) -> dict[str, Any]:
    """What ``apply_async`` gives the router. No public call routes a task without sending it."""
    return dict(task._get_exec_options())


def argument_checker(task: Task) -> Function | None:
    """The stub that ``apply_async`` checks a call with. No public call only checks."""
    return getattr(task, "__header__", None) if task.typing else None


def has_autoretry(task: Task) -> bool:
    """``autoretry_for`` replaces ``run`` with a wrapper, and keeps the original privately."""
    return "_orig_run" in vars(task)


def inner_run(task: Task) -> Function:
    """The task's ``run``, without the wrapper of ``autoretry_for``."""
    run: Function = task._orig_run if has_autoretry(task) else task.run
    return run


class TaskFunction(NamedTuple):
    run: Function
    takes_self: bool
    # None leaves it to the app's `strict_typing`.
    typing: bool | None


def task_function(task: Any) -> TaskFunction | None:
    """Any public use of a lazy task would make it, and read a configuration that may come later."""
    if type(task) is PromiseProxy and task.__evaluated__():
        task = task._get_current_object()
    if not issubclass(type(task), Proxy):
        return TaskFunction(inner_run(task), False, bool(argument_checker(task)))
    maker, args, options = (
        object.__getattribute__(task, f"_Proxy__{name}") for name in ("local", "args", "kwargs")
    )
    if args:
        function = args[0]
    else:
        # Of a shared task, only the callback that adds it to an app has the options.
        function = _closure(maker).get("fun")
        shared = (c for c in map(_closure, list(_state._on_app_finalizers)) if "options" in c)
        options = next((c["options"] for c in shared if c.get("fun") is function), None)
        if options is None:
            return None
    typing = options.get("typing", getattr(options.get("base"), "typing", None))
    return TaskFunction(function, bool(options.get("bind")), typing)


def _closure(function: Any) -> Mapping[str, Any]:
    if not inspect.isfunction(function):
        return {}
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, cells, strict=True))


def wrap_inner_run(task: Task, wrap: Callable[[Function], Function]) -> None:
    """No hook of Celery's stands between ``autoretry_for`` and the body."""
    setattr(task, "_orig_run" if has_autoretry(task) else "run", wrap(inner_run(task)))


def _pydantic_closure(task: Task) -> dict[str, CellType]:
    """Celery 5.5 and later keep ``pydantic=True`` and its options only in a wrapper's closure."""

    def is_celerys(function: Any) -> bool:
        code = getattr(function, "__code__", None)
        return code is not None and code.co_qualname.startswith("pydantic_wrapper.")

    def cells_of(function: Any) -> dict[str, CellType]:
        if not is_celerys(function):
            return {}
        cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
        # From 5.7, the context is in the closure of a helper.
        for cell in function.__closure__:
            cells |= cells_of(cell.cell_contents)
        return cells

    return cells_of(inspect.unwrap(type(task).run, stop=is_celerys))


def is_pydantic(task: Task) -> bool:
    return bool(_pydantic_closure(task))


def has_pydantic_context(task: Task) -> bool:
    return is_pydantic(task) and bool(_pydantic_closure(task)["context"].cell_contents)


def has_default_pydantic_dump(task: Task) -> bool:
    """Whether it is a ``pydantic=True`` task without ``pydantic_dump_kwargs``."""
    closure = _pydantic_closure(task)
    return bool(closure) and closure["dump_kwargs"].cell_contents == {"mode": "json"}


def wrap_pydantic_function(task: Task, wrap: Callable[[Function], Function]) -> None:
    """The only way to see the returned model before Celery's dump has masked its secrets."""
    cell = _pydantic_closure(task)["task_fun"]
    cell.cell_contents = wrap(cell.cell_contents)


def dumped_arguments(task: Task, args: Any, kwargs: Any) -> Any:
    """From Celery 5.7, ``apply_async`` dumps the models that a ``pydantic=True`` task is given."""
    dump = getattr(task, "_dump_pydantic_arguments", None)
    return dump(args, kwargs) if dump else (args, kwargs)


# Canvases. Nothing public says what a canvas would send, or lets another send it.


class CanvasRecorder(Protocol):
    def apply(self, kind: str, original: Function, sig: Any, /, *args: Any, **more: Any) -> Any: ...
    def call(self, function: Callable[[], Any]) -> Any: ...
    def apply_chord(self, body: Any) -> None: ...
    def then(self, result: Any, weak: bool) -> None: ...
    def splice(self, sig: Any) -> None: ...


_CONTAINER_CLASSES = {"chain": canvas._chain, "group": canvas.group, "chord": canvas.chord}


def _patch(cls: type, name: str, current: Callable[[], Any], instead: Function) -> None:
    """Calls ``instead(found, original, ...)`` while ``current()`` finds something."""
    original = getattr(cls, name)

    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if (found := current()) is None:
            return original(*args, **kwargs)
        return instead(found, original, *args, **kwargs)

    setattr(cls, name, method)


@cache
def wrap_canvas(current: Callable[[], CanvasRecorder | None]) -> None:
    def apply(kind: str, recorder: CanvasRecorder, /, *args: Any, **options: Any) -> Any:
        return recorder.apply(kind, *args, **options)

    def call(recorder: CanvasRecorder, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return recorder.call(partial(original, *args, **kwargs))

    def freeze(recorder: CanvasRecorder, original: Function, sig: Any, **options: Any) -> Any:
        recorder.splice(sig)
        return original(sig, **options)

    def then(
        recorder: CanvasRecorder, _: Function, /, result: Any, *args: Any, weak: bool = False
    ) -> Any:
        # It would subscribe to each member's result, on the network.
        recorder.then(result, weak)
        return result.on_ready.then(*args)

    others = {"task": canvas.Signature, "map": canvas._basemap, "chunks": canvas.chunks}
    for kind, cls in (_CONTAINER_CLASSES | others).items():
        _patch(cls, "apply_async", current, partial(apply, kind))
    _patch(canvas.Signature, "__call__", current, call)
    _patch(canvas.group, "_freeze_group_tasks", current, freeze)
    _patch(AsyncResult, "then", current, then)
    # In eager mode a canvas would run its tasks, where it should give them to `apply_async`.
    utils.Settings.task_always_eager = property(
        lambda conf: current() is None and conf["task_always_eager"]
    )


def wrap_chords(backend: Any, current: Callable[[], CanvasRecorder | None]) -> None:
    """Each backend has its own way to count a chord's members. A run needs none of them."""
    _wrap_chords_of(type(backend), current)  # type: ignore[arg-type]
    # Key-value backends that can count, such as memcached's, set the method on the instance.
    if (own := vars(backend).get("apply_chord")) and not hasattr(own, "__wrapped__"):
        _patch(backend, "apply_chord", current, lambda r, _, header, body, **o: r.apply_chord(body))


@cache
def _wrap_chords_of(backend: type, current: Callable[[], CanvasRecorder | None]) -> None:
    _patch(backend, "apply_chord", current, lambda r, _, b, header, body, **o: r.apply_chord(body))
    for name in "set_chord_size", "ensure_chords_allowed":
        _patch(backend, name, current, lambda *args, **kwargs: None)


@cache
def wrap_canvas_calls(around: Function) -> None:
    """Has chains, groups and chords call ``around(original, sig, ...)`` for ``apply_async``."""
    for cls in _CONTAINER_CLASSES.values():
        _patch(cls, "apply_async", lambda: True, lambda _, *a, **options: around(*a, **options))


def merged_call(sig: Any, args: Any, kwargs: Any, options: Mapping[str, Any]) -> Any:
    """What a task's signature would give ``apply_async``. ``clone`` copies each option, deeply."""
    given = {name: value for name, value in options.items() if value is not None}
    args, kwargs, merged = sig._merge(args, kwargs, given)
    return tuple(args), dict(kwargs), dict(merged)


@cache
def wrap_backends(current: Callable[[], Any], store: Function, errbacks: Function) -> None:
    """The tracer stores states and calls errbacks on the backend, and tells no hook of either."""
    _patch(Backend, "store_result", current, store)
    _patch(Backend, "_call_task_errbacks", current, errbacks)


def new_backend(app: Celery) -> Any:
    """``app.backend`` gives each thread the same one every time."""
    return app._get_backend()


def is_awaited(backend: Any, task_ids: Iterable[str]) -> bool:
    """Tells whether a result object waits for one of these ids. No public name lists those."""
    waiting = getattr(backend, "_pending_results", ())
    return any(task_id in results for task_id in task_ids for results in waiting)


def is_result_backend(value: object) -> bool:
    return isinstance(value, Backend)


def call_errbacks(backend: Any, request: Any, error: BaseException, traceback: str | None) -> None:
    """``mark_as_failure`` would also go on with the request's chord, and store the failure."""
    backend._call_task_errbacks(request, error, traceback)


# Tracers. A signal cannot stop a task or change its arguments, so we go around the tracer.

_AROUND = "_tsumugi_around_tracer"


class _TracerSlot:
    """Celery assigns ``task.__trace__`` at times of its own, such as after each reconnect."""

    def __set__(self, task: Task, tracer: Tracer) -> None:
        vars(task)["__trace__"] = tracer

    def __get__(self, task: Task | None, owner: object = None) -> Tracer | None:
        if task is None:
            return None
        tracer, around = vars(task).get("__trace__"), vars(task).get(_AROUND)
        return partial(around, task, tracer) if tracer and around else tracer


def intercept_tracer(task: Task, around: Function) -> None:
    """Has a worker call ``around(task, tracer, ...)`` in place of ``tracer(...)``."""
    vars(task)[_AROUND] = around
    type(task).__trace__ = _TracerSlot()


def tracer_of(task: Task) -> Tracer:
    """Celery's own tracer, made now if the task was registered after Celery made the others."""
    if not vars(task).get("__trace__"):
        task.__trace__ = trace.build_tracer(task.name, task, app=task.app)
    tracer: Tracer = vars(task)["__trace__"]
    return tracer


def eager_tracer(task: Task) -> Tracer:
    """``Task.apply`` would make a request of its own, and repeat a retry at once."""
    tracer: Tracer = trace.build_tracer(task.name, task, eager=True, app=task.app)
    return tracer


def trace_result(error: Exception, task_state: str) -> Any:
    """What a tracer returns for a task that has raised. The pool expects it also from us."""
    try:
        raise error
    except Exception:
        return trace.trace_ok_t(einfo.ExceptionInfo(), trace.TraceInfo(task_state, error), 0, None)


def state_in(result: Any) -> str | None:
    """The state in a tracer's result, or None if the task has succeeded."""
    return getattr(result.info, "state", None)


def success_in(result: Any) -> tuple[str | None, float | None]:
    """The repr of the value in a tracer's result, and the seconds that the task has taken."""
    return result.retstr, result.runtime


def error_in(result: Any) -> BaseException | None:
    error = getattr(result.info, "retval", None)
    return error if isinstance(error, BaseException) else None


# The worker's main process.

_TIMEOUT_NAMES = _names_in(request.Request.on_timeout)


class Request(request.Request):  # type: ignore[misc]
    """Adds hooks. Celery's signals come too late to defer its handling, and lack the process id.

    Each hook must call ``handle`` with a request, now or later, for Celery to do its part. It need
    not be this one: in a lambda, ``super()`` is that of the lambda's argument.
    """

    def on_cancelled(self, handle: Function) -> None:
        handle(self)

    def on_revoked(self, handle: Function, terminated: bool, expired: bool) -> None:
        handle(self)

    def on_hard_timeout(self, timeout: float) -> None:
        """Also calls the task's hooks, which may release a lock. Celery does so only from 5.7."""
        super().on_timeout(False, timeout)
        if _is_replaced(request.Request.on_timeout):
            # What Celery does cannot be seen, and a hook must not run twice.
            return
        error, task = TimeLimitExceeded(timeout), self.task
        if "on_failure" not in _TIMEOUT_NAMES:
            exc_info = trace_result(error, states.FAILURE).retval
            task.on_failure(error, self.id, self.args, self.kwargs, exc_info)
        if "after_return" not in _TIMEOUT_NAMES:
            task.after_return(states.FAILURE, error, self.id, self.args, self.kwargs, None)

    def mark_ready(self) -> None:
        """Ends the worker's hold on it. Celery does so only in the handling that we defer."""
        state.task_ready(self)

    def set_arguments(self, args: Any, kwargs: Any) -> None:
        """For the hooks that Celery calls in this process. The properties are read-only."""
        self._args, self._kwargs = args, kwargs
        self.request_dict.update(args=args, kwargs=kwargs)
        self.__dict__.pop("_context", None)

    def _announce_cancelled(self, *args: Any, **kwargs: Any) -> None:
        self._already_cancelled = True
        self.on_cancelled(lambda each: super()._announce_cancelled(*args, **kwargs))

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        self._already_revoked = True
        how = reason, terminated, signum, expired
        self.on_revoked(lambda r: super()._announce_revoked(*how), terminated, expired)


def exception_in(exc_info: Any) -> Any:
    """billiard wraps an exception that has come from another process."""
    error = exc_info.exception
    return error.exc if isinstance(error, einfo.ExceptionWithTraceback) else error


def raising_module(error: BaseException) -> str | None:
    """The name of the module that raised it. In a pool process, billiard wraps ``sys.exit``."""
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    places = [(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames]
    return [place for place in places if place != ("billiard.pool", "exit")][-1][0]


def active_requests() -> list[Any]:
    """Those that are running. ``inspect`` would need the broker and the event loop."""
    while True:
        # The main thread may change them meanwhile.
        with suppress(RuntimeError):
            return list(state.active_requests)


def held_requests(consumer: Any) -> list[Any]:
    """All that the worker has received. ``inspect`` would need the broker and the event loop."""
    while True:
        try:
            # Not `state.requests`: before 5.7, it keeps those that a lost connection has dropped.
            held = [*state.reserved_requests, *state.active_requests]
            held += getattr(state, "scheduled_requests", ())
            # Tasks with a `rate_limit` wait here.
            for bucket in getattr(consumer, "task_buckets", {}).values():
                held += [waiting for waiting, _ in bucket.contents] if bucket else []
        except RuntimeError:
            # The main thread has changed them meanwhile.
            continue
        return held


def before_tasks_reload(consumer: Any, hook: Callable[[], object]) -> None:
    """``worker.reload()`` takes in tasks that were registered since, and sends no signal."""
    update_strategies = consumer.update_strategies

    def patched() -> None:
        hook()
        update_strategies()

    consumer.update_strategies = patched


@cache
def after_limits_change(hook: Callable[[str], object]) -> None:
    """``control.rate_limit`` and ``control.time_limit`` send no signal. It gets the task's name."""

    def patched(command: Function, panel: Any, task_name: Any = None, **arguments: Any) -> Any:
        answer = command(panel, task_name, **arguments)
        hook(str(task_name))
        return answer

    for name in "rate_limit", "time_limit":
        control.Panel.data[name] = partial(patched, control.Panel.data[name])


def revoked_ids() -> list[object]:
    return list(state.revoked)


def after_revoking(hook: Callable[[Iterable[object]], object]) -> None:
    """Ids come from commands, from other workers and from a state file, and none sends a signal."""
    add, update = state.revoked.add, state.revoked.update

    def patched_add(item: object, *args: Any, **kwargs: Any) -> None:
        add(item, *args, **kwargs)
        hook([item])

    def patched_update(other: Any) -> None:
        update(other)
        hook(other or ())

    state.revoked.add, state.revoked.update = patched_add, patched_update


@cache
def add_to_requests_by_id(more: Callable[[], Mapping[str, Any]]) -> None:
    """``revoke`` and ``query_task`` know only the requests of messages. These come before them."""
    find = control._find_requests_by_id

    def patched(ids: Iterable[str]) -> Iterator[Any]:
        found = more()
        for task_id in ids:
            yield from [found[task_id]] if task_id in found else find([task_id])

    control._find_requests_by_id = patched


def log_received(context: Mapping[str, Any]) -> None:
    """Writes the line that the main process writes for each message."""
    if strategy.logger.isEnabledFor(logging.INFO):
        strategy.logger.info(trace.LOG_RECEIVED, context, extra={"data": context})


def has_own_handling(task: Task) -> bool:
    """Whether the task has a strategy or a request class other than Celery's and ours."""
    return task.Strategy != Task.Strategy or _is_users_request(task.Request)


@cache
def _is_users_request(request_class: Any) -> bool:
    modules = (cls.__module__ for cls in symbol_by_name(request_class).__mro__)
    return any(m.partition(".")[0] not in ("builtins", "celery", "celery_tsumugi") for m in modules)


class _TaskAllowance:
    """Stands for ``max_tasks_per_child`` in billiard's loop, which counts only messages."""

    def __init__(self) -> None:
        self.tasks: int | None = None
        self.kibibytes: int | None = None
        self.messages = self.extra = 0

    def __gt__(self, messages: int) -> bool:
        self.messages = messages
        return self.tasks is None or messages + self.extra < self.tasks

    def __eq__(self, messages: Any) -> bool:
        return not self > messages


_allowance = _TaskAllowance()


def take_over_task_limit() -> None:
    """Makes a new pool process count carried nodes against its ``max_tasks_per_child``.

    billiard counts only messages, and has no hook through which a process can ask to be replaced.
    """
    worker = getattr(current_process(), "_target", None)
    if isinstance(worker, billiard_pool.Worker) and worker.maxtasks is not _allowance:
        _allowance.tasks, _allowance.kibibytes = worker.maxtasks, worker.max_memory_per_child
        worker.maxtasks = worker.maxtasks and _allowance


def count_extra_task() -> None:
    _allowance.extra += 1


def is_process_used_up() -> bool:
    """Whether the pool will replace this process when its current message ends."""
    tasks, kibibytes = _allowance.tasks, _allowance.kibibytes
    if tasks and _allowance.messages + 1 + _allowance.extra >= tasks:
        return True
    return bool(kibibytes and billiard_pool.mem_rss() > kibibytes)


def intercept_cold_shutdown(consumer: Any, around: Callable[[Function], object]) -> None:
    """Has Celery call ``around(cancel)`` in place of cancelling tasks in its signal handler.

    It does so from 5.5, under either name, and sends a signal only when it has finished.
    """
    for name in _CANCEL_NAMES:
        if cancel := getattr(consumer, name, None):
            setattr(consumer, name, partial(around, cancel))


def postpone_stop(pool: Any) -> Callable[[], object]:
    """Makes ``pool.stop`` do nothing, and returns the real one. The handler calls it next."""
    pool.stop = lambda: None
    return partial(type(pool).stop, pool)


def is_prefork(pool_class: type) -> bool:
    """Celery has no flag for a pool that forks, and a subclass may make processes in other ways."""
    return pool_class.__module__ == "celery.concurrency.prefork"


def is_one_process(pool_class: type) -> bool:
    """Whether it is one of Celery's pools that run their tasks in the main process."""
    modules = {f"celery.concurrency.{name}" for name in ("solo", "thread", "gevent", "eventlet")}
    return any(cls.__module__ in modules for cls in pool_class.__mro__)


def is_gevent(pool: Any) -> bool:
    """Whether it is a gevent pool that can kill a task. Those before Celery 5.5 cannot."""
    return "_pool_map" in vars(pool) and type(pool).__module__ == "celery.concurrency.gevent"


def is_solo(pool: Any) -> bool:
    return isinstance(pool, solo.TaskPool)


def is_threads(pool: Any) -> bool:
    return isinstance(pool, thread.TaskPool)


# Brokers.


def connection_settings(connection: Connection) -> dict[str, Any]:
    """``clone()`` fails on a connection from Celery's pool, and ``info()`` loses the transport."""
    return dict(connection._info(resolve=False))


def drop_socket(connection: Connection) -> None:
    """``collect()`` alone says goodbye on AMQP, and ``connection.connection`` would reconnect."""
    if hasattr(connection._connection, "sock"):
        connection._connection.collect()


def batch(producer: Any) -> AbstractContextManager[object]:
    """From kombu 5.7, the messages that are published within it share a round trip to Redis."""
    return producer.batch() if hasattr(producer, "batch") else nullcontext()


def keep_redis_client(channel: Any) -> None:
    """kombu builds a Redis client for each message, which costs more than sending it.

    This gives the channel one client with one connection, so only one thread may use it at a time.
    """
    client = channel.Client(connection_pool=channel.pool, single_connection_client=True)
    channel.conn_or_acquire = lambda given=None: nullcontext(given or client)


def has_queue_lengths(transport: Any) -> bool:
    """A transport that cannot count inherits a method which says that each queue is empty."""
    return getattr(getattr(transport, "Channel", None), "_size", None) is not virtual.Channel._size


def binding_matches(exchange_type: str, binding_key: str, routing_key: str) -> bool:
    """kombu's rules for direct and topic exchanges are otherwise reached only through a broker."""
    if kind := virtual.exchange.STANDARD_EXCHANGE_TYPES.get(exchange_type):
        rules = kind(None)
        binding = rules.prepare_bind("queue", "exchange", binding_key, None)
        return bool(rules.lookup([binding], "exchange", routing_key, None))
    return False


def poll_sql_broker_every(seconds: float) -> None:
    """kombu hands its ``polling_interval`` option to SQLAlchemy, which refuses it."""
    from kombu.transport.sqlalchemy import Transport

    Transport.polling_interval = seconds


@cache
def survive_lost_redis_broker() -> None:
    """Celery collects a lost connection and then closes it, which can end the worker.

    Errors can cut the collecting short and leave a channel open. kombu then restores that one's
    messages through the client that it has dropped, and raises ``AttributeError``. Skipping the
    restore leaves them where one that failed in the outage would.
    """
    from kombu.transport.redis import QoS

    restore = QoS.restore_unacked

    def restore_unless_collected(self: Any, client: Any = None) -> None:
        transport = self.channel.connection
        if transport is None or transport.client is not None:
            restore(self, client)

    QoS.restore_unacked = restore_unless_collected


# Result backends.


def is_backend(backend_class: type, kind: Literal["redis", "database"]) -> bool:
    """Goes by the names of Celery's modules, since importing one needs its driver."""
    return any(cls.__module__ == f"celery.backends.{kind}" for cls in backend_class.__mro__)


def redis_client(backend: Any, options: Mapping[str, Any], for_sentinels: Mapping[str, Any]) -> Any:
    """A client for the backend's server. ``backend.client`` takes no options of ours."""
    given = backend._transport_options
    sentinel_kwargs = {**for_sentinels, **(given.get("sentinel_kwargs") or {})}
    backend._transport_options = {**given, "sentinel_kwargs": sentinel_kwargs}
    return backend._create_client(**{**backend.connparams, **options})


def plain_redis_handshake() -> dict[str, Any]:
    """The options that keep the installed redis-py from sending HELLO and CLIENT SETINFO."""
    from redis import Redis

    known = inspect.signature(Redis).parameters
    names = ["driver_info"] if "driver_info" in known else ["lib_name", "lib_version"]
    options = dict.fromkeys(names) | {"protocol": 2}
    return {name: value for name, value in options.items() if name in known}


def is_tls_advice(error: ValueError) -> bool:
    """Whether the backend's error is one that quotes no part of the URL. Only its text tells."""
    from celery.backends import redis

    names = "E_REDIS_SSL_CERT_REQS_MISSING_INVALID", "E_REDIS_SSL_PARAMS_AND_SCHEME_MISMATCH"
    return any(str(error) == getattr(redis, name, None) for name in names)


# asyncio, which has no public way to tell any of these.


def awaited_by(task: "asyncio.Task[Any]") -> "asyncio.Future[Any] | None":
    return getattr(task, "_fut_waiter", None)


def is_retrieved(task: "asyncio.Task[Any]") -> bool:
    """Whether it has ended, and somebody has seen its exception if it has one."""
    return task.done() and not getattr(task, "_log_traceback", False)


def has_asyncio_timeout() -> bool:
    """Whether the clock of a ``timeout``, a ``wait_for`` or a ``wait`` is running on this loop."""
    timers = getattr(asyncio.get_running_loop(), "_scheduled", ())
    calls = (timer._callback for timer in timers if not timer.cancelled())
    return any(getattr(c, "__module__", "") in ("asyncio.timeouts", "asyncio.tasks") for c in calls)


# ``signal.signal`` tries to make an enum of the old handler, which takes many times as long.
set_signal_handler: Callable[[int, Any], Any] = resolve_name("_signal:signal")
