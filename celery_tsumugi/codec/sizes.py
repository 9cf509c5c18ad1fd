"""Measures a value before pydantic copies it, because nothing can interrupt that copy.

A count is a lower bound of the encoded size, so a value that would fit is never refused here.
"""

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set, ValuesView
from io import IOBase
from itertools import chain
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from celery_tsumugi.errors import ValueTooLargeError

# Nothing this deep can be stored, and the encoder says so.
_MAX_DEPTH = 200
_SEQUENCES = list, tuple, Set, deque, range, ValuesView


class OverLimitError(Exception):
    """The caller, who knows what the value is called, turns this into `too_large`."""


def too_large(what: str, limit: int, size: int | None = None) -> ValueTooLargeError:
    measured = f"more than {limit:,}" if size is None else f"{size:,}"
    verb = "are" if what.startswith("the arguments ") else "is"
    return ValueTooLargeError(
        f"{what} {verb} too large: {measured} bytes, and tsumugi_max_value_size is {limit:,}. "
        "Store the data elsewhere and pass a reference, or raise the setting."
    )


def check_size(value: object, limit: int, what: str) -> object:
    """Returns the value. An iterator becomes a list, since only reading it shows its size."""
    counter = SizeCounter(limit)
    try:
        if isinstance(value, Iterator) and not isinstance(value, IOBase):
            return [counter.add(item) for item in value]
        return counter.add(value)
    except OverLimitError:
        raise too_large(what, limit) from None


class SizeCounter:
    """Raises `OverLimitError` once the added values exceed the limit."""

    def __init__(self, limit: int) -> None:
        self._left = limit
        # A repeated part is walked once. It is kept so that no other object can get its id.
        self._seen: dict[int, tuple[object, int]] = {}

    def add(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, str | bytes | bytearray | SecretStr | SecretBytes):
            self._left -= len(value) + 2
        elif isinstance(value, int):
            self._left -= value.bit_length() // 4 or 1
        elif seen := self._seen.get(id(value)):
            self._left -= seen[1]
        elif depth < _MAX_DEPTH and (parts := _parts(value)):
            before = self._left
            # For a value that contains itself.
            self._seen[id(value)] = value, 1
            self._left -= 1
            for part in parts:
                self._left -= 1
                self.add(part, depth + 1)
            self._seen[id(value)] = value, before - self._left
        else:
            self._left -= 1
        if self._left < 0:
            raise OverLimitError
        return value


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, _SEQUENCES):
        return value
    if isinstance(value, Mapping):
        return chain.from_iterable(value.items())
    if isinstance(value, BaseModel):
        return [item for _, item in value]
    if isinstance(value, Secret):
        return [value.get_secret_value()]
    if dataclasses.is_dataclass(value):
        return [getattr(value, f.name, None) for f in dataclasses.fields(value) if f.init]
    return ()
