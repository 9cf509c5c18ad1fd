"""Refuses a value that is too large before pydantic copies it, which nothing could interrupt."""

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
    """For a caller that knows what the value is, and turns this into `too_large`."""


def too_large(what: str, limit: int, size: int | None = None) -> ValueTooLargeError:
    measured = f"more than {limit:,}" if size is None else f"{size:,}"
    return ValueTooLargeError(
        f"{what} is too large: {measured} bytes, and tsumugi_max_value_size is {limit:,}. "
        "Store the data elsewhere and pass a reference, or raise the setting."
    )


def check_size(value: object, limit: int, what: str) -> object:
    """Gives the value back, but an iterator as a list, since it may have no end."""
    tally = Tally(limit)
    try:
        if isinstance(value, Iterator) and not isinstance(value, IOBase):
            return [tally.add(item) for item in value]
        return tally.add(value)
    except OverLimitError:
        raise too_large(what, limit) from None


class Tally:
    """Counts the bytes that values take at the least, and walks a shared part only once."""

    def __init__(self, limit: int) -> None:
        self._left = limit
        # Holding a value keeps its id its own.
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
