"""Reading annotations, and validating by them."""

import dataclasses
import inspect
import json
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    PydanticUserError,
    SecretBytes,
    SecretStr,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import ErrorDetails

from celery_tsumugi.codec.numbers import holds_written_float
from celery_tsumugi.errors import FlowDefinitionError, InvalidInputError

_MAX_PROBLEMS = 1000

# How the names of pydantic's errors begin, where rounding a number may be their cause.
_ABOUT_VALUES = (
    "assertion_error",
    "decimal_max",
    "decimal_whole",
    "finite_number",
    "greater_than",
    "less_than",
    "multiple_of",
    "value_error",
)


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The annotations that resolve; a name imported only for type checkers spoils no other."""
    function = inspect.unwrap(function)
    module = sys.modules.get(getattr(function, "__module__", ""))
    names = getattr(function, "__globals__", None) or getattr(module, "__dict__", {})
    hints = {}
    for name, hint in getattr(function, "__annotations__", {}).items():
        holder = type("Holder", (), {"__annotations__": {name: hint}})
        try:
            hints.update(typing.get_type_hints(holder, names, names, include_extras=True))
        except (NameError, AttributeError, TypeError):
            continue
    return hints


def first_parameter_hint(function: Callable[..., Any]) -> Any:
    """An input's type. Passing over one that does not resolve would switch validation off."""
    first = next(iter(inspect.signature(function).parameters.values()))
    if first.annotation is first.empty:
        return Any
    try:
        return hints_of(function)[first.name]
    except KeyError:
        raise ValueError(
            f"the annotation {first.annotation!r} cannot be resolved; "
            "define or import its names at the top level of the module"
        ) from None


def return_hint(function: Callable[..., Any]) -> Any:
    if isinstance(function, partial):
        return return_hint(function.func)
    if isinstance(function, type):
        return function
    hint = getattr(function, "__annotations__", {}).get("return", Any)
    return hint if isinstance(hint, type) else hints_of(function).get("return", Any)


def validate(value: object, hint: Any, what: str, *, strict: bool | None = None) -> Any:
    """Check all of ``value`` against ``hint``."""
    if hint is Any:
        return value
    try:
        return _validate_python(value, hint, strict)
    except ValidationError as error:
        problems = _first_problems(error)
    except PydanticUserError as error:
        raise FlowDefinitionError(f"pydantic cannot check {what}: {error.message}") from error
    # A strict model takes dates and the like as text only when they come as JSON.
    if strict is None and (text := _as_json([value])):
        try:
            return _validate_json(text, value, hint)
        except ValidationError as error:
            worded = {(*problem["loc"], problem["type"]): problem for problem in problems}
            remaining = _first_problems(error)
            if remaining[0]["type"] != "json_invalid":
                problems = [worded.get((*p["loc"], p["type"]), p) for p in remaining]
        except TypeError:
            # A validator that is not written for JSON.
            pass
    raise refusal(what, [(".".join(map(str, p["loc"][1:])), p["msg"]) for p in problems])


def _validate_python(value: object, hint: Any, strict: bool | None) -> Any:
    checked = _adapter(hint).validate_python((value,), by_name=True, strict=strict)[0]
    # For `Iterable`, pydantic gives an iterator that a second loop would find empty.
    return list(checked) if type(checked).__name__ == "ValidatorIterator" else checked


def _validate_json(text: str, value: object, hint: Any) -> Any:
    if not holds_written_float(value):
        return _adapter(hint).validate_json(text, by_name=True)[0]
    # pydantic reads JSON's numbers as floats. So the text settles only whether the types fit.
    try:
        _adapter(hint).validate_json(text, by_name=True)
    except ValidationError as error:
        if error.error_count() > _MAX_PROBLEMS:
            raise
        problems = error.errors()
        # By input, since a union also reports why its other members do not fit.
        doubtful = {repr(p["input"]) for p in problems if p["type"].startswith(_ABOUT_VALUES)}
        if any(repr(problem["input"]) not in doubtful for problem in problems):
            raise
    return _validate_python(value, hint, strict=False)


def _as_json(value: object) -> str | None:
    with suppress(ValueError, TypeError, RecursionError):
        if json.loads(text := json.dumps(value)) == value:
            return text
    return None


_adapters: dict[int, tuple[Any, TypeAdapter[tuple[Any]]]] = {}


def _adapter(hint: Any) -> TypeAdapter[tuple[Any]]:
    # By identity, since a hint need not be hashable; holding it keeps the id its own.
    if (entry := _adapters.get(id(hint))) is None:
        if len(_adapters) > 1000:
            _adapters.clear()
        # Inside a tuple, because pydantic takes no config for a bare class.
        config = ConfigDict(arbitrary_types_allowed=True)
        entry = _adapters[id(hint)] = hint, TypeAdapter(tuple[hint], config=config)
    return entry[1]


def is_checkable(hint: Any) -> bool:
    """False where pydantic knows a class only by ``isinstance``, which JSON never satisfies."""
    try:
        TypeAdapter(hint)
    except Exception:
        return False
    return True


def has_class(hint: Any) -> bool:
    """Whether plain data could differ from what the hint describes."""
    return (
        _known_to_have_class(hint)
        if isinstance(hint, type)
        else next(_named(hint, []), None) is not None
    )


@lru_cache(maxsize=1024)
def _known_to_have_class(kind: type) -> bool:
    return next(_named(kind, []), None) is not None


def classes_in(hint: Any, *, with_subclasses: bool = True) -> Iterator[type]:
    """The models, dataclasses and enums that a value of this hint may hold, nearest first."""
    seen: list[Any] = []
    pending = list(_named(hint, seen))
    for kind in pending:
        if not issubclass(kind, tuple) or issubclass(kind, Enum):
            yield kind
        below = _direct_subclasses(kind) if with_subclasses else []
        for inner in (*below, *field_hints(kind).values()):
            pending += _named(inner, seen)


def is_secret(hint: Any) -> bool:
    """A field of such a type can still hold plain text: pydantic does not convert defaults."""
    return hint in (SecretStr, SecretBytes) or any(map(is_secret, typing.get_args(hint)))


def is_typed_dict(kind: Any) -> bool:
    """``typing.is_typeddict`` does not know those of ``typing_extensions``."""
    return isinstance(kind, type) and hasattr(kind, "__required_keys__")


def subclasses(kind: type) -> Iterator[type]:
    """The newest first, for classes that are defined anew in each call."""
    yield kind
    for subclass in reversed(_direct_subclasses(kind)):
        yield from subclasses(subclass)


def _direct_subclasses(kind: type) -> list[type]:
    # On `type` itself, the method is unbound.
    return type.__subclasses__(kind)


@lru_cache(maxsize=1024)
def field_hints(kind: type) -> dict[str, Any]:
    if issubclass(kind, BaseModel):
        return {name: info.annotation for name, info in kind.model_fields.items()}
    return {name: hint for base in reversed(kind.__mro__) for name, hint in hints_of(base).items()}


def _named(hint: Any, seen: list[Any]) -> Iterator[type]:
    """The classes that a hint names. Hints may contain themselves."""
    if hint is None or any(hint is other for other in seen):
        return
    seen.append(hint)
    inner: list[Any] = []
    if isinstance(hint, Enum):
        inner = [type(hint)]
    elif not isinstance(hint, type):
        inner = [typing.get_origin(hint), getattr(hint, "__value__", None), *typing.get_args(hint)]
    elif is_typed_dict(hint):
        inner = list(field_hints(hint).values())
    elif (
        issubclass(hint, BaseModel | Enum)
        or dataclasses.is_dataclass(hint)
        or (issubclass(hint, tuple) and hasattr(hint, "_fields"))
    ):
        yield hint
    for part in inner:
        yield from _named(part, seen)


def _first_problems(error: ValidationError) -> list[ErrorDetails]:
    """From JSON, since a million problems take a gigabyte as dicts."""
    text = error.json(include_url=False, include_context=False, include_input=False)
    problems, end = [], 0
    for _ in range(min(error.error_count(), _MAX_PROBLEMS)):
        problem, end = json.JSONDecoder().raw_decode(text, end + 1)
        problems.append(problem)
    return problems


def refusal(what: str, problems: list[tuple[str, str]]) -> InvalidInputError:
    listed = "; ".join(f"{place}: {text}" if place else text for place, text in problems[:10])
    return InvalidInputError(f"{what} is invalid: {listed}", problems=problems)
