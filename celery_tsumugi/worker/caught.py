"""Stores an exception that a workflow has caught, so that a replay can raise it again.

The class is looked for among those already loaded: no stored name is ever imported.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from celery_tsumugi.errors import InvalidInputError, StepFailedError
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.values import decode, encode

_MAX_PART = 65_536
# Built-in exceptions keep these outside `__dict__`.
_SLOTS = ("errno", "strerror", "filename", "name", "path")


def freeze(error: Exception) -> str:
    kind, message = type(error), Failure.of(error).message
    slots = {name: value for name in _SLOTS if (value := getattr(error, name, None)) is not None}
    attributes = {name: value for name, value in (slots | vars(error)).items() if _fits(value)}
    args = error.args if _fits(error.args) else (message,)
    data = {"class": _name(kind), "message": message, "args": args, "attributes": attributes}
    return encode(data, 2**31, "an exception")


def thaw(text: str) -> Exception:
    data = decode(text)
    kind = next((cls for cls in _subclasses(Exception) if _name(cls) == data["class"]), None)
    try:
        error = _construct(kind, data) if kind else None
    except Exception:
        error = None
    return error or StepFailedError(f"{data['class']}: {data['message']}")


def _construct(kind: type[Exception], data: dict[str, Any]) -> Exception:
    if kind.__name__ == "ValidationError" and hasattr(kind, "from_exception_data"):
        # Pydantic's cannot be made in the ordinary way.
        made: Exception = kind.from_exception_data(data["message"], [])
        return made
    # `__init__` may take other arguments than `args` holds.
    error = kind.__new__(kind, *data["args"])
    error.args = data["args"]
    for name, value in data["attributes"].items():
        with suppress(AttributeError, TypeError):
            setattr(error, name, value)
    return error


def _fits(value: object) -> bool:
    try:
        encode(value, _MAX_PART, "")
    except InvalidInputError:
        return False
    return True


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    # The newest first, for classes that are defined anew in each call.
    for subclass in reversed(type.__subclasses__(kind)):
        yield from _subclasses(subclass)
