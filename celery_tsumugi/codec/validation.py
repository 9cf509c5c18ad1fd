"""Reading annotations, and validating by them."""

import json
from contextlib import suppress
from typing import Any

from pydantic import (
    ConfigDict,
    PydanticUserError,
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
