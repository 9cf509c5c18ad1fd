"""Turns stored models, dataclasses and enums back into objects, guided by an annotation.

A stored label is only compared with the classes that the annotation leads to, so nothing is ever
imported. If one matches, the object is assembled as it was, and its validators do not run a second
time. If none does, as after a deploy, pydantic validates the plain data. If the class has only
changed, a stored field that still has its type keeps its value.
"""

import dataclasses
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from enum import Enum
from typing import Any

from pydantic import BaseModel, RootModel

from celery_tsumugi.codec import foreign, hints, validation
from celery_tsumugi.codec.decoding import READERS, counts_in, decode, is_uncollected, object_parts
from celery_tsumugi.codec.fan_outs import FanOut, Uncollected, map_results
from celery_tsumugi.codec.hints import has_type
from celery_tsumugi.codec.labels import has_label, is_of_module, label, may_vary
from celery_tsumugi.codec.recasting import fields_to_recast, recast
from celery_tsumugi.codec.secret_fields import secret_fields, wrap_secrets
from celery_tsumugi.codec.sets import stabilize
from celery_tsumugi.codec.values import Stored
from celery_tsumugi.errors import FlowDefinitionError

# Unlike a listing, users' code must not be given the plain data of a registered type.
_FOREIGN = '"$":["registered"'


def plain(value: Any) -> Any:
    if isinstance(value, Stored):
        return decode(value.text)
    if isinstance(value, FanOut):
        return map_results(value, plain)
    return value


def load(text: str | None, classes: Callable[[str], Iterable[type]]) -> Any:
    """``classes`` gives those that may be meant by a qualified name."""
    if text is None or not ('"$":["object"' in text or '"$":["enum"' in text or _FOREIGN in text):
        return decode(text)
    return _Loader(classes).value(json.loads(text))


def restore(value: Any, hint: Any) -> Any:
    """Restores the objects whose classes match, and leaves the rest as plain data."""
    return restore_text(value.text, hint) if isinstance(value, Stored) else plain(value)


def restore_text(text: str | None, hint: Any) -> Any:
    if text is None or (hint is Any and _FOREIGN not in text):
        return decode(text)
    return load(text, lambda _: hints.classes_in(hint))


def rebuild(value: Any, hint: Any, what: str, *, was_accepted: bool = False) -> Any:
    """Restores, and validates the rest. As in Celery, a hint such as ``int`` is not enforced."""
    if hint is Any:
        return restore(value, hint)
    value = recast(restore(value, hint), hint)
    if value is None or not hints.has_class(hint) or has_type(value, hint):
        return value
    try:
        return conform(value, hint, what, was_accepted=was_accepted)
    except FlowDefinitionError:
        # An existing task's annotation was never meant for pydantic.
        return value


def conform(value: Any, hint: Any, what: str, *, was_accepted: bool = False) -> Any:
    """Validates what is left of stored data. That is plain, which a strict model would refuse."""
    value = recast(value, hint)
    if was_accepted:
        return stabilize(validation.validate_accepted(value, hint, what))
    return stabilize(validation.validate(value, hint, what, strict=False))


class _Loader:
    def __init__(self, classes: Callable[[str], Iterable[type]]) -> None:
        self._classes = classes
        # By label: the class that matches it, and a class of its name with other fields.
        self._found: dict[str, Any] = {}
        self._changed: dict[str, Any] = {}
        # How many objects were left as plain data. The field that holds one is validated.
        self._misses = 0

    def value(self, data: Any) -> Any:
        if isinstance(data, list):
            return list(map(self.value, data))
        if not isinstance(data, dict):
            return data
        if "$" not in data:
            return {key: self.value(item) for key, item in data.items()}
        tag, content = data["$"]
        if "registered" in data and not (tag in ("object", "enum") and self._find(content[0])):
            theirs = foreign.read_or(self.value(data["registered"]), foreign.UNKNOWN)
            if theirs is not foreign.UNKNOWN:
                return theirs
        if tag == "registered":
            return foreign.read(self.value(content))
        if tag == "object":
            return self._object(*object_parts(content))
        content = self.value(content)
        if tag == "enum" and (kind := self._find(content[0])):
            with suppress(ValueError):
                return kind(content[1])
        self._misses += tag == "enum"
        return READERS[tag](content)

    def _find(self, wanted: str) -> Any:
        if wanted not in self._found:
            name, _, _ = wanted.rsplit(":", 2)
            alike = wanted.rpartition(":")[0]
            named = [k for k in self._classes(name) if k.__qualname__ == name and has_label(k)]
            matching = [kind for kind in named if label(kind).startswith(alike)]
            exact = [kind for kind in matching if label(kind) == wanted]
            self._found[wanted] = next(iter(exact or matching), None)
            own = (k for k in named if is_of_module(wanted, k) and not issubclass(k, Enum))
            self._changed[wanted] = next(own, None)
        return self._found[wanted]

    def _object(self, wanted: str, stored: dict[str, Any], details: dict[str, Any]) -> Any:
        kind, fields, lossy = self._find(wanted), {}, set(details.get("lossy", ()))
        if is_uncollected(wanted, stored, details):
            return Uncollected(**counts_in(stored)) if kind else counts_in(stored)
        misses = self._misses
        for name, data in stored.items():
            before = self._misses
            fields[name] = self.value(data)
            if self._misses > before:
                lossy.add(name)
        self._misses = misses
        unset, changed = details.get("unset", {}), self._changed[wanted]
        if kind is None and changed and _is_unchanged(changed, fields, lossy | unset.keys()):
            kind = changed
        if kind:
            private = self.value(details.get("private"))
            return _assemble(kind, _repair_fields(kind, fields, lossy), unset, private)
        given = {name: item for name, item in fields.items() if unset.get(name, True)}
        data = fields["root"] if details.get("root") else given
        if changed:
            # The caller validates what is left, and knows what a refusal means.
            with suppress(ValueError, TypeError, LookupError, AttributeError):
                return _migrate(changed, data, given)
        self._misses += 1
        return data


def _is_unchanged(kind: Any, fields: dict[str, Any], unchecked: set[str]) -> bool:
    """Whether the order of a set explains why the class's label is not the stored one."""
    if not may_vary(kind):
        return False
    declared = _declared(kind)
    is_open = issubclass(kind, BaseModel) and kind.model_config.get("extra") == "allow"
    return (
        fields.keys() >= declared.keys() if is_open else fields.keys() == declared.keys()
    ) and all(name in unchecked or has_type(fields[name], hint) for name, hint in declared.items())


def _declared(kind: Any) -> dict[str, Any]:
    known = hints.field_hints(kind)
    if issubclass(kind, BaseModel):
        return known
    return {field.name: known.get(field.name, Any) for field in dataclasses.fields(kind)}


def _repair_fields(kind: Any, fields: dict[str, Any], lossy: set[str]) -> dict[str, Any]:
    for name, hint in fields_to_recast(kind).items():
        if name in fields:
            fields[name] = recast(fields[name], hint)
            lossy = lossy - {name} if has_type(fields[name], hint) else lossy
    for name in lossy & fields.keys():
        hint = hints.field_hints(kind).get(name, Any)
        with suppress(FlowDefinitionError):
            what = f"{kind.__name__}.{name}"
            fields[name] = conform(fields[name], hint, what, was_accepted=True)
    # 0.1.0 stored a secret's plain default as it was.
    for name, hint in secret_fields(kind).items():
        if name in fields:
            fields[name] = wrap_secrets(fields[name], hint)
    return fields


def _assemble(kind: Any, fields: dict[str, Any], unset: dict[str, bool], private: Any) -> Any:
    if not issubclass(kind, BaseModel):
        return _assemble_dataclass(kind, fields)
    # `model_post_init` gets copies, since it may change the fields again.
    given = deepcopy(fields) if kind.__pydantic_post_init__ else fields
    extra = {name: item for name, item in given.items() if name not in kind.model_fields}
    state = {
        "__dict__": {name: item for name, item in given.items() if name not in extra},
        "__pydantic_extra__": extra if kind.model_config.get("extra") == "allow" else None,
        "__pydantic_fields_set__": fields.keys() - unset.keys(),
        "__pydantic_private__": None,
    }
    # As pickle does it. `model_construct` mistakes names for aliases, and has a parameter `cls`.
    model = object.__new__(kind)
    (RootModel if issubclass(kind, RootModel) else BaseModel).__setstate__(model, state)
    if kind.__pydantic_post_init__:
        model.model_post_init(None)
        vars(model).update((name, fields[name]) for name in fields.keys() - extra.keys())
    if private:
        object.__setattr__(model, "__pydantic_private__", private)
    return model


def _migrate(kind: Any, data: object, stored: dict[str, Any]) -> Any:
    """Validates for a changed class. A field that still has its type keeps its stored value."""
    made = conform(deepcopy(data), kind, kind.__name__, was_accepted=True)
    for name, hint in _declared(kind).items():
        if name in stored and has_type(stored[name], hint):
            object.__setattr__(made, name, stored[name])
        if name in secret_fields(kind) and hasattr(made, name):
            object.__setattr__(made, name, wrap_secrets(getattr(made, name), hint))
    return made


def _assemble_dataclass(kind: Any, fields: dict[str, Any]) -> object:
    try:
        # `__post_init__` may add attributes. It gets copies, since it may change the fields again.
        given = deepcopy(fields) if hasattr(kind, "__post_init__") else fields
        made = kind(**{f.name: given[f.name] for f in dataclasses.fields(kind) if f.init})
    except Exception:
        made = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(made, name, value)
    return made
