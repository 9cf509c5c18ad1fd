"""Looks into the libraries' functions, to tell what the installed version does."""

import inspect
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def is_replaced(function: Any) -> bool:
    """Whether another library, such as a monitoring agent, has hidden Celery's own code."""
    if function is None:
        return False
    return not getattr(inspect.unwrap(function), "__module__", "").startswith(
        ("celery.", "billiard.")
    )


def names_in(function: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (*code.co_names, *code.co_varnames, *code.co_cellvars) if code else ()
