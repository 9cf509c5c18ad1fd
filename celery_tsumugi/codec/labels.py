"""Names classes and annotations, so that a reader can tell whether a deploy has changed them.

A label is stored with each object, and a type's digest is part of a flow's version. Both must be
the same in every process that runs the same code, and in every release of this package.

So an annotation's ``repr`` is made independent of the hash seed. A set's items are sorted. A
`Literal` or an enum may have been made from a set, which only the source shows: an order that is
written there is kept, and any other is sorted. Nothing else in the text may change, or the labels
that 0.1.0 stored would no longer match.
"""

import dataclasses
import inspect
import re
import sys
import typing
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import ModuleType
from typing import Any

from pydantic import BaseModel

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.codec.hints import classes_in

# Marks a field that one of our dataclasses has gained, so that what was stored still matches.
NOT_IN_LABEL = "tsumugi.not_in_label"
# The names of a script that is run, while workers import it under its own.
_SCRIPTS = "__main__", "__mp_main__"
_TOKEN = re.compile(
    r"""
    '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*"
    | <\w+:\ [^<>]*>                        # an enum's member
    | Literal\[ | partial\( | \w+ | ,\  | .
    """,
    re.DOTALL | re.VERBOSE,
)
_LITERAL_IN_SOURCE = re.compile(r"Literal\[([^\]]*)\]")
# Comments, and what stands around the name of an enum's member in the source and in a `repr`.
_NOT_NAMES = re.compile(r"\s#.*|\w+\.(?=[A-Za-z_])|: [^<>]*>")
_NUMBER = re.compile(r"[-+.\de]+")


@lru_cache(maxsize=1024)
def label(kind: Any) -> str:
    """``name:fields:module``, the last two as digests. The module tells equal classes apart."""
    fields = in_fixed_order(_text(_fields(kind)), _modules(kind))
    return f"{kind.__qualname__}:{digest(fields)[:6]}:{_module_digest(kind.__module__)}"


def type_digest(hint: Any, module: str) -> str:
    """``module`` is where the hint is written."""
    # Without subclasses, of which each process may have loaded others.
    kinds = list(classes_in(hint, with_subclasses=False))
    described = [_members(k) if issubclass(k, Enum) else _fields(k) for k in kinds]
    modules = [module, *(name for kind in kinds for name in _modules(kind))]
    text = in_fixed_order(_text([hint, *described]), modules, bound_arguments=True)
    return digest(text)[:6]


def is_of_module(stored: str, kind: type) -> bool:
    """Whether the label may be of a class from the same module as ``kind``."""
    modules = map(_module_digest, (kind.__module__, *_SCRIPTS))
    return kind.__module__ in _SCRIPTS or stored.rpartition(":")[2] in modules


@lru_cache(maxsize=1024)
def may_vary(kind: Any) -> bool:
    """Whether another process may have another label for it, as 0.1.0 had with any set."""
    tokens = _TOKEN.findall(_text(_fields(kind)))
    return any(token in ("{", "Literal[", "partial(") for token in tokens)


def has_label(kind: type) -> bool:
    return issubclass(kind, Enum | BaseModel) or dataclasses.is_dataclass(kind)


def _fields(kind: Any) -> list[object]:
    if issubclass(kind, Enum):
        return []
    if issubclass(kind, BaseModel):
        return [(name, f.annotation, f.metadata) for name, f in kind.model_fields.items()]
    return [(f.name, f.type) for f in dataclasses.fields(kind) if NOT_IN_LABEL not in f.metadata]


def _modules(kind: type) -> list[str]:
    return [base.__module__ for base in kind.__mro__]


def _module_digest(module: str) -> str:
    return digest(module)[:4]


def _text(described: list[object]) -> str:
    # Addresses and the main module's name differ between processes.
    return re.sub(r"0x[0-9a-f]+|\w+\.(?=[A-Za-z_])", "", repr(described))


def in_fixed_order(text: str, modules: list[str], *, bound_arguments: bool = False) -> str:
    """``modules`` declare what ``text`` describes.

    With ``bound_arguments``, the lists, tuples and dicts that a ``partial`` holds are sorted too.
    """
    # For each open bracket: the bracket, and the tokens of each of its items.
    stack: list[tuple[str, list[list[str]]]] = [("", [[]])]
    for token in _TOKEN.findall(text):
        if token in ("(", "[", "{", "Literal[", "partial("):
            stack.append((token, [[]]))
        elif token == ", ":
            stack[-1][1].append([])
        elif token in (")", "]", "}") and len(stack) > 1:
            opening, parts = stack.pop()
            items = ["".join(part) for part in parts]
            if all(map(_NUMBER.fullmatch, items)):
                # Numbers have the same hash everywhere. But a set's order also depends on how it
                # was filled, which differs between a module's first import and its cached code.
                unordered = False
                if opening == "{":
                    items.sort(key=lambda number: (len(number), number))
            elif opening == "Literal[":
                unordered = items != sorted(items) and not _is_written(items, modules)
            else:
                is_bound = bound_arguments and any(outer == "partial(" for outer, _ in stack)
                unordered = is_bound or (opening == "{" and ":" not in parts[0])
            inside = ", ".join(sorted(items) if unordered else items)
            stack[-1][1][-1].append(f"{opening}{inside}{token}")
        else:
            stack[-1][1][-1].append(token)
    return "".join(opening + ", ".join(map("".join, parts)) for opening, parts in stack)


def _members(kind: type[Enum]) -> list[Enum]:
    try:
        # It finds a `class` statement, and no call of `Enum(...)`.
        inspect.getsource(kind)
    except (OSError, TypeError, SyntaxError):
        return sorted(kind, key=lambda member: member.name)
    return list(kind)


def _is_written(items: list[str], modules: list[str]) -> bool:
    names = _names(", ".join(items))
    own = [module for name in modules if (module := sys.modules.get(name))]
    return any(names in _written_in(module) for module in own) or any(
        names in _written_in(module) for module in _with_alias(names)
    )


def _with_alias(names: tuple[str, ...]) -> Iterator[ModuleType]:
    """The modules from which such a `Literal` may have been imported."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and names in _aliases_in(module, len(vars(module))):
            yield module


@lru_cache(maxsize=8192)
def _aliases_in(module: ModuleType, _size: int) -> set[tuple[str, ...]]:
    """``_size`` is in the cache's key, since the module may not have been fully imported."""
    # By `type` first, since looking at a lazy object would evaluate it.
    aliases = (v for v in list(vars(module).values()) if type(v).__module__ in ("typing", "types"))
    texts = (repr(alias) for alias in aliases if typing.get_origin(alias))
    return {_names(inside) for text in texts for inside in _LITERAL_IN_SOURCE.findall(text)}


@lru_cache(maxsize=256)
def _written_in(module: ModuleType) -> set[tuple[str, ...]]:
    with suppress(OSError, TypeError):
        return set(map(_names, _LITERAL_IN_SOURCE.findall(inspect.getsource(module))))
    return set()


def _names(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", _NOT_NAMES.sub("", text)))
