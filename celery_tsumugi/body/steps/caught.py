"""Stores an exception that a workflow has caught, so that a replay can raise it again.

The exception is taken apart into its arguments, its attributes and its slots, and is put together
from those. No constructor or ``__setattr__`` of the user's runs, so it does not matter how the
class is built. `error_classes` finds the class, and no stored name is ever imported.

Each value is a *part*, ``[how, data]``, or None if it is lost. Release 0.1.0 knows only the
`_FIRST_KINDS`. So a part of another kind stands under ``more``, where that release does not look.
"""

import json
from contextlib import suppress
from functools import lru_cache
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import PydanticCustomError
from pydantic_core.core_schema import ErrorType

from celery_tsumugi.body.steps import error_classes
from celery_tsumugi.body.steps.missing import MissingValue, printable
from celery_tsumugi.codec import loaded, recasting, restoring
from celery_tsumugi.codec.values import decode, dumps, encode_exactly
from celery_tsumugi.errors import InvalidInputError, UnstorableValueError
from celery_tsumugi.model.failure import MAX_MESSAGE, clip, message_of

Part = list[Any] | None

_MAX_PART = 65_536
# For all the values of one exception, and of those inside it.
_MAX_TOTAL = 16 * _MAX_PART
_MAX_DEPTH = 16
_FIRST_KINDS = "value", "error", "errors"
_BUILT_IN: dict[str, Any] = {kind.__name__: kind for kind in recasting.BUILT_IN}
_PYDANTICS_OWN = frozenset(get_args(ErrorType))
_LINKS = "__cause__", "__context__"
_UNSTORABLE = (
    "of a caught error cannot be stored, so a replay does not have it. "
    "Catch the error inside the step, and return what the workflow needs to know."
)


def dump(error: Exception) -> str:
    return dumps(_Writer().error(error, 0))


def load(text: str) -> Exception:
    try:
        data = restoring.load(text, loaded.named)
    except InvalidInputError:
        # A deploy has changed the class of an attribute. The branch must still be the same.
        data = decode(text)
    error: Exception = _Reader().error(data)
    return error


@lru_cache(maxsize=256)
def _slots(kind: type) -> dict[str, Any]:
    """The attributes outside ``__dict__``, of classes in Python and in C alike."""
    return {
        name: slot
        for base in reversed(kind.__mro__)
        for name, slot in vars(base).items()
        if (type(slot) is MemberDescriptorType or name == "characters_written")
        and base not in (BaseException, BaseExceptionGroup)
        # The object that lacked an attribute may be anything, and tracebacks look into it.
        and (base, name) != (AttributeError, "obj")
        and name not in ("__weakref__", "stored_text")
    }


def _is_native(slot: Any) -> bool:
    return "__slots__" not in vars(slot.__objclass__)


def _attributes_of(error: BaseException) -> dict[str, Any]:
    found = {}
    kind: type = type(error)
    for name, slot in _slots(kind).items():
        with suppress(AttributeError):
            # In C an empty slot reads as None, but `OSError` would print a None that was set.
            if (value := slot.__get__(error)) is not None or not _is_native(slot):
                found[name] = value
    if error.__cause__ is not None:
        found["__cause__"] = error.__cause__
    elif isinstance(error.__context__, Exception) and not error.__suppress_context__:
        found["__context__"] = error.__context__
    return found | _variables_of(error)


def _variables_of(value: object) -> dict[str, Any]:
    items = getattr(value, "__dict__", {}).items()
    return {name: item for name, item in items if type(name) is str and name != "$"}


class _Writer:
    def __init__(self) -> None:
        self._left = _MAX_TOTAL
        # By id. The error is kept so that no other object can get its id.
        self._seen: dict[int, tuple[int, BaseException]] = {}

    def error(self, error: BaseException, depth: int) -> dict[str, Any]:
        self._seen[id(error)] = len(self._seen), error
        text = message_of(error)
        message = clip(text, MAX_MESSAGE)
        data: dict[str, Any] = error_classes.describe(type(error))
        data |= {"message": message}
        if text != message and len(text) <= _MAX_PART:
            data["text"] = text
        more: dict[str, Any] = {}
        if isinstance(error, ValidationError):
            more["problems"] = self._problems(error, text, depth)
            problems = error.errors(include_url=False, include_context=False, include_input=False)
            data["problems"] = [error.title, [p | {"loc": _tagged(p["loc"])} for p in problems]]
        args = self._arguments(error, depth)
        if isinstance(error, BaseExceptionGroup) and error.args[:1] != (error.message,):
            # Its constructor takes other arguments than the group is made from.
            more["group"] = [self.part(each, depth) for each in (error.message, error.exceptions)]
        if not all(part and part[0] in _FIRST_KINDS for part in args):
            more["args"], args = args, [["value", message]]
        data["args"], data["attributes"] = args, {}
        for name, value in _attributes_of(error).items():
            part = self.part(value, depth)
            if part and (part[0] not in _FIRST_KINDS or name == "__context__"):
                more.setdefault("attributes", {})[name] = part
                part = self._value(value)[0]
            data["attributes"][name] = part
        return data | {"more": more} if more else data

    def _arguments(self, error: BaseException, depth: int) -> list[Part]:
        args = BaseException.args.__get__(error)  # type: ignore[attr-defined]
        return [self._shown(value, depth) for value in args]

    def _problems(self, error: ValidationError, text: str, depth: int) -> list[Any]:
        """Gives each one's input and context. An input that the model hides is not stored."""
        is_shown = "input_value=" in text
        return [
            [
                self._shown(p["input"], depth) if is_shown else None,
                self.part(p.get("ctx"), depth),
            ]
            for p in error.errors(include_url=False)
        ]

    def _shown(self, value: object, depth: int) -> Part:
        """For a value that the error's text shows. What is lost of it keeps its own text."""
        return self.part(value, depth, is_shown=True) or self._printed(value)

    def _printed(self, value: object) -> Part:
        if type(value) is str:
            return ["value", clip(value, MAX_MESSAGE)]
        with suppress(Exception):
            texts = [clip(text, MAX_MESSAGE) for text in (str(value), repr(value))]
            self._left -= sum(map(len, texts))
            return ["printed", [type(value).__name__, *texts]] if self._left > 0 else None
        return None

    def _value(self, value: object) -> tuple[Part, bool]:
        """Also tells whether taking the value apart could keep more of it."""
        try:
            text, is_exact = encode_exactly(value, max(min(_MAX_PART, self._left), 256))
        except Exception as error:
            return None, isinstance(error, UnstorableValueError)
        self._left -= len(text)
        return ["value", json.loads(text)], not is_exact

    def part(self, value: Any, depth: int, *, is_shown: bool = False) -> Part:
        kind = type(value)
        if issubclass(kind, MissingValue):
            return None
        if id(value) in self._seen:
            return ["same", self._seen[id(value)][0]]
        if depth > _MAX_DEPTH:
            return None
        if issubclass(kind, BaseException):
            return ["error", self.error(value, depth + 1)]
        if kind in (list, tuple) and value and all(issubclass(type(v), Exception) for v in value):
            parts: list[Any] = [self.part(member, depth) for member in value]
            if kind is list and all(how == "error" for how, _ in parts):
                return ["errors", [data for _, data in parts]]
            return [kind.__name__, parts]
        whole, has_more = self._value(value)
        base = next((base for base in recasting.BUILT_IN if issubclass(kind, base)), None)
        if not (has_more and base) or self._left < 0:
            return whole
        return self._taken_apart(value, base, depth + 1, is_shown) or whole

    def _taken_apart(self, value: Any, base: Any, depth: int, is_shown: bool) -> Part:
        """For a collection with errors or lost values in it, and a subclass of a built-in type."""
        if base in (dict, list, tuple):
            self._left -= 16 * (base.__len__(value) + 1)
            if self._left < 0:
                return None
            items = dict.items(value) if base is dict else base.__iter__(value)
            flat = [each for pair in items for each in pair] if base is dict else items
            write = self._shown if is_shown else self.part
            plain: Part = [base.__name__, [write(item, depth) for item in flat]]
        else:
            plain = self._value(value)[0]
        name = loaded.name_of(type(value))
        if not plain or type(value) is base or loaded.at(name) is not type(value):
            return plain
        variables = {key: self.part(item, depth) for key, item in _variables_of(value).items()}
        return ["subclass", [name, base.__name__, plain, variables]]


def _tagged(place: tuple[Any, ...]) -> dict[str, Any]:
    return {"$": ["tuple", list(place)]}


class _Reader:
    """It meets the errors in the order in which they were written, and so knows their numbers."""

    def __init__(self) -> None:
        self._errors: list[Any] = []

    def error(self, data: dict[str, Any]) -> Any:
        kind, more, number = error_classes.find(data), data.get("more", {}), len(self._errors)
        self._errors.append(None)
        where = f"{kind.__name__}.args"
        details = more.get("problems") and [self._parts(p, "An input") for p in more["problems"]]
        args = self._parts(more.get("args") or data["args"], where)
        made_from = self._parts(more["group"], where) if "group" in more else args
        try:
            error = _invalid(data, details) if "problems" in data else _new(kind, made_from)
        except Exception:
            error = _new_stand_in(data)
        self._errors[number] = error
        parts = data["attributes"] | more.get("attributes", {})
        attributes = {n: self._part(part, f"{kind.__name__}.{n}") for n, part in parts.items()}
        refused = _fill(error, args, attributes)
        if refused or not _says(error, data):
            # Its text needs what is lost, or a class in C guards its fields.
            with suppress(Exception):
                own: type = type(error)
                twin = _new(error_classes.with_text(own, refused), made_from)
                object.__setattr__(twin, "stored_text", data.get("text", data["message"]))
                _fill(twin, args, attributes)
                vars(twin).update({name: attributes[name] for name in refused})
                self._errors[number] = error = twin
        return error

    def _parts(self, parts: list[Part], where: str) -> list[Any]:
        return [self._part(part, where) for part in parts]

    def _part(self, part: Part, where: str) -> Any:
        match part:
            case ["value", value]:
                return value
            case ["error", data]:
                return self.error(data)
            case ["errors", members]:
                return list(map(self.error, members))
            case ["same", number] if self._errors[number] is not None:
                return self._errors[number]
            case ["list" | "tuple" as how, parts]:
                return _BUILT_IN[how](self._parts(parts, where))
            case ["dict", parts]:
                flat = self._parts(parts, where)
                with suppress(Exception):
                    return dict(zip(flat[::2], flat[1::2], strict=True))
            case ["subclass", [name, base, plain, variables]]:
                value = self._part(plain, where)
                state = {key: self._part(each, where) for key, each in variables.items()}
                with suppress(Exception):
                    value = recasting.assemble(loaded.at(name), _BUILT_IN[base], value)
                    value.__dict__.update(state)
                return value
            case ["printed", texts]:
                return printable(f"{where} {_UNSTORABLE}", *texts)
        return MissingValue(f"{where} {_UNSTORABLE}")


def _new(kind: Any, args: list[Any]) -> Any:
    """Makes an instance as the nearest class that is written in C does."""
    native = kind
    while type(vars(native).get("__new__")) is not BuiltinFunctionType:
        native = native.__base__
    if native.__module__ == "builtins" and native is not BaseExceptionGroup:
        # With arguments, `OSError` would choose a subclass.
        error = native.__new__(kind)
        if kind.__module__ == "builtins":
            # 0.1.0 left it to the constructor to fill the slots, as those of `UnicodeError`.
            with suppress(Exception):
                error.__init__(*args)
        return error
    return native.__new__(kind, *args)


def _new_stand_in(data: dict[str, Any]) -> Any:
    with suppress(Exception):
        return _new(error_classes.stand_in(data), [])
    return _new(error_classes.stand_in(data | {"bases": []}), [])


def _fill(error: BaseException, args: list[Any], attributes: dict[str, Any]) -> tuple[str, ...]:
    """Gives the names of the slots that did not take their values."""
    BaseException.args.__set__(error, args)  # type: ignore[attr-defined]
    kind: type = type(error)
    slots, refused = _slots(kind), []
    for name, value in attributes.items():
        is_lost = issubclass(type(value), MissingValue)
        if name in _LINKS:
            if not is_lost:
                vars(BaseException)[name].__set__(error, value)
            continue
        if (slot := slots.get(name)) is None or getattr(kind, name, None) is not slot:
            vars(error)[name] = value
        try:
            # Code in C trusts its slots to hold the right types.
            if slot and is_lost and _is_native(slot):
                refused.append(name)
            elif slot:
                slot.__set__(error, value)
        except (AttributeError, TypeError):
            refused.append(name)
    return tuple(refused)


def _says(error: BaseException, data: dict[str, Any]) -> bool:
    text = message_of(error)
    if "text" in data:
        return bool(text == data["text"])
    return bool(text == data["message"] or clip(text, MAX_MESSAGE) == data["message"])


def _invalid(data: dict[str, Any], details: list[list[Any]] | None) -> ValidationError:
    """pydantic words its own kinds of problem, in one way for Python's input and one for JSON."""
    title, problems = data["problems"]
    # 0.1.0 stored no details.
    details = details or [[None, None]] * len(problems)
    is_hidden = "input_value=" not in data["message"]
    own: list[Any] = []
    custom: list[Any] = []
    for problem, (given, context) in zip(problems, details, strict=True):
        context = context if type(context) is dict else None
        kind = PydanticCustomError(problem["type"], problem["msg"], context)
        custom.append({"type": kind, "loc": problem["loc"], "input": given})
        known = {"type": problem["type"]} | ({"ctx": context} if context else {})
        own.append(custom[-1] | known if problem["type"] in _PYDANTICS_OWN else custom[-1])
    for source in "python", "json":
        with suppress(Exception):
            error = ValidationError.from_exception_data(title, own, source, is_hidden)
            if [p["msg"] for p in error.errors()] == [p["msg"] for p in problems]:
                return error
    return ValidationError.from_exception_data(title, custom, hide_input=is_hidden)
