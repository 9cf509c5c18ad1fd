"""Validates a value by an annotation, with pydantic, and reports why it is refused.

Inputs are validated at the start of a run, and stored data where its class has changed. Refusing a
value must not cost much more than accepting it would.
"""

import json
from contextlib import suppress
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, SchemaValidator

from celery_tsumugi.codec.numbers import holds_written_float
from celery_tsumugi.codec.sizes import OverLimitError, SizeCounter
from celery_tsumugi.errors import FlowDefinitionError, InvalidInputError

_MAX_PROBLEMS = 1000
# pydantic builds an error for every bad item, and millions of those exhaust the memory. So in a
# value of more bytes than this, each collection reports only its first bad item.
_LARGE = 16_384
_COLLECTIONS = "list", "tuple", "set", "frozenset", "deque", "dict", "ordered-dict", "counter"

# The prefixes of pydantic's error types that a rounded number may cause.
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
    """Returns the converted value, or raises `InvalidInputError`."""
    if hint is Any:
        return value
    try:
        validator = _validator_for(value, hint)
        return _validate_python(validator, value, strict)
    except ValidationError as error:
        problems = _first_problems(error)
    except PydanticUserError as error:
        raise FlowDefinitionError(f"pydantic cannot check {what}: {error.message}") from error
    # A strict model takes dates and the like as text only when they come as JSON.
    if strict is None and (text := _as_json([value])):
        try:
            return _validate_json(validator, text, value)
        except ValidationError as error:
            # The messages of the first try speak of Python's types, which the caller gave.
            earlier = {(*problem["loc"], problem["type"]): problem for problem in problems}
            remaining = _first_problems(error)
            if remaining[0]["type"] != "json_invalid":
                problems = [earlier.get((*p["loc"], p["type"]), p) for p in remaining]
        except TypeError:
            # A validator that is not written for JSON.
            pass
    raise refusal(what, [(".".join(map(str, p["loc"][1:])), p["msg"]) for p in problems])


def _validate_python(validator: Any, value: object, strict: bool | None) -> Any:
    checked = validator.validate_python((value,), by_name=True, strict=strict)[0]
    # For `Iterable`, pydantic gives an iterator that a second loop would find empty.
    return list(checked) if type(checked).__name__ == "ValidatorIterator" else checked


def _validate_json(validator: Any, text: str, value: object) -> Any:
    if not holds_written_float(value):
        return validator.validate_json(text, by_name=True)[0]
    # pydantic reads JSON's numbers as floats. So the text settles only whether the types fit.
    try:
        validator.validate_json(text, by_name=True)
    except ValidationError as error:
        if error.error_count() > _MAX_PROBLEMS:
            raise
        problems = error.errors()
        # By input, since a union also reports why its other members do not fit.
        doubtful = {repr(p["input"]) for p in problems if p["type"].startswith(_ABOUT_VALUES)}
        if any(repr(problem["input"]) not in doubtful for problem in problems):
            raise
    return _validate_python(validator, value, strict=False)


def _as_json(value: object) -> str | None:
    with suppress(ValueError, TypeError, RecursionError):
        if json.loads(text := json.dumps(value)) == value:
            return text
    return None


_validators: dict[tuple[int, bool], tuple[Any, Any]] = {}


def _validator_for(value: object, hint: Any) -> Any:
    try:
        SizeCounter(_LARGE).add(value)
        is_large = False
    except OverLimitError:
        is_large = True
    # By identity, since a hint need not be hashable. It is kept so that no other gets its id.
    if (entry := _validators.get((id(hint), is_large))) is None:
        if len(_validators) > 1000:
            _validators.clear()
        # Inside a tuple, because pydantic takes no config for a bare class.
        adapter = TypeAdapter(tuple[hint], config=ConfigDict(arbitrary_types_allowed=True))
        entry = _validators[id(hint), is_large] = hint, _fail_fast(adapter) if is_large else adapter
    return entry[1]


def _fail_fast(adapter: TypeAdapter[Any]) -> SchemaValidator:
    schema = _with_fail_fast(dict(adapter.core_schema))
    try:
        # Otherwise a model is checked by its own validator, and not by our copy of its schema.
        return SchemaValidator(schema, _use_prebuilt=False)
    except TypeError:
        # An older pydantic offers no such choice.
        return SchemaValidator(schema)


def _with_fail_fast(part: Any) -> Any:
    """Copies a core schema, and sets ``fail_fast`` on each collection in it."""
    if type(part) in (list, tuple):
        return type(part)(map(_with_fail_fast, part))
    if type(part) is not dict:
        return part
    if part.get("type") == "default":
        # The default itself is the user's data.
        return part | {"schema": _with_fail_fast(part["schema"])}
    copy = {key: _with_fail_fast(inner) for key, inner in part.items()}
    return copy | {"fail_fast": True} if part.get("type") in _COLLECTIONS else copy


def is_checkable(hint: Any) -> bool:
    """False where pydantic knows a class only by ``isinstance``, which JSON never satisfies."""
    try:
        TypeAdapter(hint)
    except Exception:
        return False
    return True


def _first_problems(error: ValidationError) -> list[ErrorDetails]:
    """Reads them from JSON, since ``error.errors()`` would build a dict for every problem."""
    text = error.json(include_url=False, include_context=False, include_input=False)
    problems, end = [], 0
    for _ in range(min(error.error_count(), _MAX_PROBLEMS)):
        problem, end = json.JSONDecoder().raw_decode(text, end + 1)
        problems.append(problem)
    return problems


def refusal(what: str, problems: list[tuple[str, str]]) -> InvalidInputError:
    listed = "; ".join(f"{place}: {text}" if place else text for place, text in problems[:10])
    return InvalidInputError(f"{what} is invalid: {listed}", problems=problems)
