"""Validates a value by an annotation, with pydantic, and reports why it is refused.

Inputs are validated at the start of a run, and stored data where its class has changed. Refusing a
value must not cost much more than accepting it would.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, SchemaValidator

from celery_tsumugi.codec import typed_dicts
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


_BY_THE_CLOCK = "date_future", "datetime_future"
_FUNCTIONS = "function-before", "function-after", "function-wrap"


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
    raise _refusal_of(what, problems)


def check_again(value: object, hint: Any, what: str) -> None:
    """For a value that its starter has validated. A time that has passed since is no fault."""
    try:
        _validate_python(_validator_for(value, hint), value, strict=False)
    except ValidationError as error:
        if problems := [p for p in _first_problems(error) if p["type"] not in _BY_THE_CLOCK]:
            raise _refusal_of(what, problems) from None
    except PydanticUserError as error:
        raise FlowDefinitionError(f"pydantic cannot check {what}: {error.message}") from error


def validate_accepted(value: object, hint: Any, what: str) -> Any:
    """For a value that was valid once. Only its types and declared constraints can refuse it now.

    The clock has moved, and a validator may ask a database that has changed.
    """
    try:
        # On a copy, since a validator may change what it is given.
        return validate(_copy_of(value), hint, what, strict=False)
    except FlowDefinitionError:
        raise
    except Exception:
        validator = _rebuilt(_adapter(hint), _forgiving)
    try:
        return _validate_python(validator, value, strict=False)
    except ValidationError as error:
        raise _refusal_of(what, _first_problems(error)) from None


def _copy_of(value: object) -> object:
    with suppress(Exception):
        return deepcopy(value)
    return value


def _refusal_of(what: str, problems: list[ErrorDetails]) -> InvalidInputError:
    paths = [tuple(map(str, problem["loc"][1:])) for problem in problems]
    error = refusal(what, [(".".join(at), p["msg"]) for at, p in zip(paths, problems, strict=True)])
    error.paths = paths
    return error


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
        adapter = _adapter(hint)
        validator = _rebuilt(adapter, _failing_fast) if is_large else adapter
        entry = _validators[id(hint), is_large] = hint, validator
    return entry[1]


def _adapter(hint: Any) -> TypeAdapter[Any]:
    typed_dicts.prepare(hint)
    # Inside a tuple, because pydantic takes no config for a bare class.
    return TypeAdapter(tuple[hint], config=ConfigDict(arbitrary_types_allowed=True))


def _rebuilt(adapter: TypeAdapter[Any], change: Callable[[Any], Any]) -> SchemaValidator:
    schema = _changed(change, dict(adapter.core_schema))
    try:
        # Otherwise a model is checked by its own validator, and not by our copy of its schema.
        return SchemaValidator(schema, _use_prebuilt=False)
    except TypeError:
        # An older pydantic offers no such choice.
        return SchemaValidator(schema)


def _changed(change: Callable[[Any], Any], part: Any) -> Any:
    """Copies a core schema, and passes each schema in it through ``change``."""
    if type(part) in (list, tuple):
        return type(part)(_changed(change, each) for each in part)
    if type(part) is not dict:
        return part
    if part.get("type") == "default":
        # The default itself is the user's data.
        return part | {"schema": _changed(change, part["schema"])}
    return change({key: _changed(change, inner) for key, inner in part.items()})


def _failing_fast(schema: dict[str, Any]) -> dict[str, Any]:
    return schema | {"fail_fast": True} if schema.get("type") in _COLLECTIONS else schema


def _forgiving(schema: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the clock, and passes over a user's validator that raises."""
    if schema.get("type") in ("date", "datetime"):
        return {key: setting for key, setting in schema.items() if key != "now_op"}
    if schema.get("type") in _FUNCTIONS:
        function = schema["function"]["function"]
        module = getattr(getattr(function, "func", function), "__module__", None) or ""
        # pydantic checks some declared constraints by functions of its own.
        if module.partition(".")[0] not in ("pydantic", "pydantic_core"):
            lenient = partial(_call_leniently, function, schema["type"] == "function-wrap")
            return schema | {"function": schema["function"] | {"function": lenient}}
    return schema


def _call_leniently(function: Callable[..., Any], wraps: bool, value: Any, *more: Any) -> Any:
    try:
        return function(value, *more)
    except Exception:
        return more[0](value) if wraps else value


def is_checkable(hint: Any) -> bool:
    """False where pydantic knows a class only by ``isinstance``, which JSON never satisfies."""
    try:
        typed_dicts.prepare(hint)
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
