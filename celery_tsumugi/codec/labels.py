"""Names classes and annotations, so that a reader can tell whether a deploy has changed them.

A label is stored with each object, and a type's digest is part of a flow's version. Both must be
the same in every process that runs the same code, and in every release of this package.
"""

import dataclasses
import re
from enum import Enum
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from celery_tsumugi.codec import ordering
from celery_tsumugi.codec.digests import digest
from celery_tsumugi.codec.hints import classes_in

# The names of a script that is run, while workers import it under its own.
_SCRIPTS = "__main__", "__mp_main__"


@lru_cache(maxsize=1024)
def label(kind: Any) -> str:
    """``name:fields:module``, the last two as digests. The module tells equal classes apart."""
    fields = ordering.in_fixed_order(_text(_fields(kind)), _modules(kind))
    return f"{kind.__qualname__}:{digest(fields)[:6]}:{_module_digest(kind.__module__)}"


def type_digest(hint: Any, module: str) -> str:
    """``module`` is where the hint is written."""
    # Without subclasses, of which each process may have loaded others.
    kinds = list(classes_in(hint, with_subclasses=False))
    described = [ordering.members(k) if issubclass(k, Enum) else _fields(k) for k in kinds]
    modules = [module, *(name for kind in kinds for name in _modules(kind))]
    text = ordering.in_fixed_order(_text([hint, *described]), modules, bound_arguments=True)
    return digest(text)[:6]


def is_of_module(stored: str, kind: type) -> bool:
    """Whether the label may be of a class from the same module as ``kind``."""
    modules = map(_module_digest, (kind.__module__, *_SCRIPTS))
    return kind.__module__ in _SCRIPTS or stored.rpartition(":")[2] in modules


@lru_cache(maxsize=1024)
def may_vary(kind: Any) -> bool:
    """Whether another process may have another label for it, as 0.1.0 had with any set."""
    return ordering.may_hold_set(_text(_fields(kind)))


def _fields(kind: Any) -> list[object]:
    if issubclass(kind, Enum):
        return []
    if issubclass(kind, BaseModel):
        return [(name, f.annotation, f.metadata) for name, f in kind.model_fields.items()]
    return [(f.name, f.type) for f in dataclasses.fields(kind)]


def _modules(kind: type) -> list[str]:
    return [base.__module__ for base in kind.__mro__]


def _module_digest(module: str) -> str:
    return digest(module)[:4]


def _text(described: list[object]) -> str:
    # Addresses and the main module's name differ between processes.
    return re.sub(r"0x[0-9a-f]+|\w+\.(?=[A-Za-z_])", "", repr(described))
