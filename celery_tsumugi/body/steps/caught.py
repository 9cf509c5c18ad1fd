"""Stores an exception that a workflow has caught, so that a replay can raise it again.

Its class is looked for among those already loaded: no stored name is ever imported.
"""

import sys
from contextlib import suppress
from typing import Any, NoReturn

from pydantic import ValidationError
from pydantic_core import PydanticCustomError

from celery_tsumugi.codec import hints, restoring
from celery_tsumugi.codec.values import encode
from celery_tsumugi.errors import InvalidInputError, NonRecoverableError, StepFailedError
from celery_tsumugi.model.failure import Failure

_MAX_PART = 65_536
_MAX_DEPTH = 5
# Built-in exceptions keep these outside `__dict__`.
_SLOTS = ("errno", "strerror", "filename", "name", "path", "__cause__")
_UNSTORABLE = (
    "of a caught error cannot be stored, so a replay does not have it. "
    "Catch the error inside the step, and return what the workflow needs to know."
)


class MissingValue:
    """Stands for a value that a replay lacks. Any use raises, so the replay cannot diverge."""

    def __init__(self, why: str) -> None:
        self._why = why

    def _refuse(self, *_: object) -> NoReturn:
        raise NonRecoverableError(self._why)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    @property  # type: ignore[misc]
    def __class__(self) -> NoReturn:  # type: ignore[override]
        self._refuse()

    __bool__ = __eq__ = __hash__ = __getitem__ = __iter__ = __call__ = _refuse
    __str__ = __repr__ = __format__ = _refuse


def dump(error: Exception) -> str:
    return encode(_describe(error, 0), sys.maxsize, "an exception")


def load(text: str) -> Exception:
    return _revive(restoring.load(text, restoring.loaded_classes))


def _describe(error: BaseException, depth: int) -> dict[str, Any]:
    message = Failure.of(error).message
    slots = {name: value for name in _SLOTS if (value := getattr(error, name, None)) is not None}
    args = [_part(value, depth) for value in error.args]
    described: dict[str, Any] = {
        "class": _name(type(error)),
        "bases": [_name(base) for base in type(error).__mro__[1:]],
        "message": message,
        "args": args if all(args) else [["value", message]],
        "attributes": {name: _part(value, depth) for name, value in (slots | vars(error)).items()},
    }
    if isinstance(error, ValidationError):
        problems = error.errors(include_url=False, include_context=False, include_input=False)
        described["problems"] = error.title, problems
    return described


def _part(value: Any, depth: int) -> list[Any] | None:
    """Describes an argument or an attribute. Returns None if it cannot be stored."""
    if type(value) is MissingValue or depth > _MAX_DEPTH:
        return None
    if isinstance(value, Exception):
        return ["error", _describe(value, depth + 1)]
    if isinstance(value, list | tuple) and value and all(isinstance(v, Exception) for v in value):
        return ["errors", [_describe(member, depth + 1) for member in value]]
    return ["value", value] if _is_storable(value) else None


def _revive_part(part: list[Any]) -> Any:
    how, data = part
    if how == "errors":
        return list(map(_revive, data))
    return _revive(data) if how == "error" else data


def _revive(data: dict[str, Any]) -> Exception:
    with suppress(Exception):
        error: Exception = _construct(data)
        return error
    return StepFailedError(f"{data['class']}: {data['message']}")


def _construct(data: dict[str, Any]) -> Any:
    if "problems" in data:
        title, problems = data["problems"]
        details: list[Any] = [
            {"type": PydanticCustomError(p["type"], p["msg"]), "loc": p["loc"], "input": None}
            for p in problems
        ]
        return ValidationError.from_exception_data(title, details)
    kind, args = _class_of(data), tuple(map(_revive_part, data["args"]))
    # A class's own `__init__` may take other arguments than `args` holds.
    error = kind(*args) if kind.__module__ == "builtins" else kind.__new__(kind, *args)
    error.args = args
    for name, part in data["attributes"].items():
        value = (
            _revive_part(part) if part else MissingValue(f"{kind.__name__}.{name} {_UNSTORABLE}")
        )
        with suppress(AttributeError, TypeError):
            setattr(error, name, value)
    return error


def _class_of(data: dict[str, Any]) -> Any:
    """If the class is not loaded, this makes one of the same name from the bases that are."""
    loaded: dict[str, type] = {}
    for kind in hints.subclasses(Exception):
        loaded.setdefault(_name(kind), kind)
    if data["class"] in loaded:
        return loaded[data["class"]]
    bases = tuple(loaded[name] for name in data["bases"] if name in loaded)
    return type(data["class"].rpartition(".")[2], bases, {})


def _is_storable(value: object) -> bool:
    try:
        encode(value, _MAX_PART, "")
    except InvalidInputError:
        return False
    return True


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
