"""Finds and wraps the function inside a task, behind Celery's proxies and wrappers."""

import inspect
from collections.abc import Callable, Mapping
from types import CellType
from typing import Any, NamedTuple

from celery import Task, _state
from celery.local import PromiseProxy, Proxy

from celery_tsumugi.compat.functions import Function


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
