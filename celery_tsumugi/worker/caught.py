"""Stores an exception that a workflow has caught, so that a replay can raise it again.

Classes are looked for among those already loaded: no stored name is ever imported.
"""

import sys
from contextlib import suppress
from typing import Any, NoReturn

from celery_tsumugi.errors import InvalidInputError, NonRecoverableError, StepFailedError
from celery_tsumugi.model import hints, restoring
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.values import encode

_MAX_PART = 65_536
# Built-in exceptions keep these outside `__dict__`.
_SLOTS = ("errno", "strerror", "filename", "name", "path")


class Forgotten:
    """An attribute that could not be stored. Using it must not lead to another branch."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: object) -> NoReturn:
        raise NonRecoverableError(
            f"{self._name} of a caught error cannot be stored, so a replay does not have it. "
            "Catch the error inside the step, and return what the workflow needs to know."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __bool__ = __eq__ = __getitem__ = __iter__ = __call__ = __hash__ = _refuse


def freeze(error: Exception) -> str:
    return encode(_describe(error), sys.maxsize, "an exception")


def thaw(text: str) -> Exception:
    return _revive(restoring.load(text, restoring.loaded_classes))


def _describe(error: Exception) -> dict[str, Any]:
    message = Failure.of(error).message
    slots = {name: value for name in _SLOTS if (value := getattr(error, name, None)) is not None}
    attributes = slots | vars(error)
    kept = {name: value for name, value in attributes.items() if _fits(value)}
    is_group = isinstance(error, ExceptionGroup)
    return {
        "class": _name(type(error)),
        "message": message,
        "args": error.args if _fits(error.args) else error.args[:1] if is_group else (message,),
        "attributes": kept,
        "forgotten": [name for name in attributes if name not in kept],
        "members": list(map(_describe, getattr(error, "exceptions", ()) if is_group else ())),
    }


def _revive(data: dict[str, Any]) -> Exception:
    kinds = (kind for kind in hints.subclasses(Exception) if _name(kind) == data["class"])
    with suppress(Exception):
        error: Exception = _construct(next(kinds), data)
        return error
    return StepFailedError(f"{data['class']}: {data['message']}")


def _construct(kind: Any, data: dict[str, Any]) -> Any:
    if kind.__name__ == "ValidationError" and hasattr(kind, "from_exception_data"):
        # Pydantic's cannot be made in the ordinary way.
        return kind.from_exception_data(data["message"], [])
    members = list(map(_revive, data["members"]))
    args = (*data["args"], members) if members else data["args"]
    # A class's own `__init__` may take other arguments than `args` holds.
    error = kind(*args) if kind.__module__ == "builtins" else kind.__new__(kind, *args)
    error.args = args
    forgotten = {name: Forgotten(f"{kind.__name__}.{name}") for name in data["forgotten"]}
    for name, value in (data["attributes"] | forgotten).items():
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
