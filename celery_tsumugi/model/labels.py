"""Names for classes that are the same in every process, and change when a deploy changes them."""

import dataclasses
import re
from enum import Enum
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from celery_tsumugi.model.hints import classes_in
from celery_tsumugi.model.names import digest


@lru_cache(maxsize=1024)
def label(kind: Any) -> str:
    """``name:fields:module``, the last two as digests. The module only tells twins apart."""
    return f"{kind.__qualname__}:{_digest(_fields(kind))}:{digest(kind.__module__)[:4]}"


def type_digest(hint: Any) -> str:
    # Without subclasses, of which each process may have loaded others.
    kinds = classes_in(hint, with_subclasses=False)
    return _digest([hint, *(list(k) if issubclass(k, Enum) else _fields(k) for k in kinds)])


def _fields(kind: Any) -> list[object]:
    if issubclass(kind, Enum):
        return []
    if issubclass(kind, BaseModel):
        return [(name, f.annotation, f.metadata) for name, f in kind.model_fields.items()]
    return [(f.name, f.type) for f in dataclasses.fields(kind)]


def _digest(described: list[object]) -> str:
    # Addresses and the main module's name differ between processes.
    return digest(re.sub(r"0x[0-9a-f]+|\w+\.(?=[A-Za-z_])", "", repr(described)))[:6]
