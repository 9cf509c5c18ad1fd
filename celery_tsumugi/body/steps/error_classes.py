"""Describes an exception's class so that another process, or a later deploy, finds it again.

Most classes stand in their module under their own name. The others need more:

- Several classes may have one name, as botocore makes one for each service. These *twins* are told
  apart by the classes and modules that hold them, and then by the order in which they were made.
- A deploy may have moved the class. Then it is the one of that name that was not there before.
- It may not be loaded at all. Then a stand-in of that name is made from the bases that are.
"""

import sys
from contextlib import suppress
from functools import lru_cache
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from celery_tsumugi.codec import loaded
from celery_tsumugi.codec.loaded import name_of

# A class that we have made keeps under this name the description of the one that it stands for.
_STANDS_FOR = "_tsumugi_stands_for"
_holders: WeakKeyDictionary[type, set[str]] = WeakKeyDictionary()
_namesakes: WeakKeyDictionary[type, list[str]] = WeakKeyDictionary()


def describe(kind: type) -> dict[str, Any]:
    if _STANDS_FOR in vars(kind):
        return dict(vars(kind)[_STANDS_FOR])
    name, bases = name_of(kind), [name_of(base) for base in kind.__mro__[1:]]
    described: dict[str, Any] = {"class": name, "bases": bases}
    if kind not in _namesakes:
        _namesakes[kind] = sorted(set(map(name_of, _called(kind.__name__))) - {name})
    if _namesakes[kind]:
        described["namesakes"] = _namesakes[kind]
    if loaded.at(name) is not kind:
        holders = _holders_of([kind])[0]
        twins = _held_by(holders, _twins(name, bases)) or [kind]
        rank = twins.index(kind) if kind in twins else 0
        described["twin"] = [sorted(holders), rank, len(twins)]
    return described


def find(described: dict[str, Any]) -> Any:
    name = described["class"]
    if "twin" not in described and (kind := _exception_at(name)):
        return kind
    bases = described["bases"]
    if not (twins := _twins(name, bases)):
        namesakes = tuple(described.get("namesakes", ()))
        return _moved_or_made(name, tuple(bases), namesakes, len(sys.modules))
    holders, rank, count = described.get("twin") or ([], 0, 0)
    if len(twins) > 1 and holders and (held := _held_by(set(holders), twins)):
        twins = held
        if len(twins) not in (1, count):
            # As with several sessions of one service. An `except` for any of them must match.
            with suppress(Exception):
                return _derive(name, tuple(twins), _only_class(described))
    return twins[min(rank, len(twins) - 1)]


def stand_in(described: dict[str, Any]) -> Any:
    """For a class whose instances we cannot make: one with its name and its built-in bases."""
    bases = tuple(base for base in described["bases"] if base.startswith("builtins."))
    return _made(described["class"], bases)


@lru_cache(maxsize=256)
def with_text(kind: type, hidden: tuple[str, ...]) -> Any:
    """A subclass whose text is its ``stored_text``, and which lets us set the ``hidden`` names."""
    namespace = {
        "__slots__": ("stored_text",),
        "__str__": lambda self: self.stored_text,
        **dict.fromkeys(hidden),
    }
    return _derive(name_of(kind), (kind,), describe(kind), namespace)


def _exception_at(name: str) -> Any:
    kind = loaded.at(name)
    return kind if kind and issubclass(kind, BaseException) else None


def _only_class(described: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in described.items() if k in ("class", "bases", "namesakes", "twin")}


def _called(short: str, root: type = BaseException, depth: int = sys.maxsize) -> list[type]:
    kinds = [kind for kind in loaded.below(root, depth) if kind.__name__ == short]
    return [kind for kind in kinds if _STANDS_FOR not in vars(kind)]


def _short(name: str) -> str:
    return name.rpartition(".")[2]


def _twins(name: str, bases: list[str]) -> list[type]:
    """Newest first. It looks only below the nearest base, since a replay may ask very often."""
    for depth, base in enumerate(bases, 1):
        if root := _exception_at(base):
            return [kind for kind in _called(_short(name), root, depth) if name_of(kind) == name]
    return []


def _held_by(holders: set[str], twins: list[type]) -> list[type]:
    pairs = zip(twins, _holders_of(twins), strict=True)
    return [kind for kind, own in pairs if own & holders or own == holders]


def _holders_of(twins: list[type]) -> list[set[str]]:
    """For each, the classes that have it as an attribute, and the modules' variables for it."""
    if new := {id(kind): kind for kind in twins if kind not in _holders}:
        found: dict[int, set[str]] = {key: set() for key in new}
        for holder in loaded.below(object):
            if (key := id(vars(holder).get(twins[0].__name__))) in found:
                found[key].add(name_of(holder))
        for name, module in list(sys.modules.items()):
            variables = dict(vars(module)) if type(module) is ModuleType else {}
            if not found.keys().isdisjoint(map(id, variables.values())):
                for variable, value in variables.items():
                    found.get(id(value), set()).add(f"{name}.{variable}")
        _holders.update({new[key]: names for key, names in found.items()})
    return [_holders[kind] for kind in twins]


@lru_cache(maxsize=256)
def _moved_or_made(
    name: str, bases: tuple[str, ...], namesakes: tuple[str, ...], _modules: int
) -> Any:
    """``_modules`` is in the cache's key, since a later import may bring the class."""
    kinds = _moved(name, bases, namesakes)
    if len(kinds) > 1:
        with suppress(Exception):
            return _derive(name, tuple(kinds), {"class": name, "bases": list(bases)})
    return kinds[0] if kinds else _made(name, bases)


def _moved(name: str, bases: tuple[str, ...], namesakes: tuple[str, ...] = ()) -> list[type]:
    kinds = _called(_short(name))
    # In its module with other bases, or else in another module with the same bases.
    return [kind for kind in kinds if name_of(kind) == name][:1] or [
        kind
        for kind in kinds
        if name_of(kind) not in (*namesakes, *bases)
        and kind.__module__ != "builtins"
        and {base.__name__ for base in kind.__mro__} >= set(map(_short, bases))
    ]


def _made(name: str, bases: tuple[str, ...]) -> Any:
    described = {"class": name, "bases": list(bases)}
    found = [
        _exception_at(base) or next(iter(_moved(base, bases[at:][-3:])), None)
        for at, base in enumerate(bases, 1)
    ]
    kinds = tuple(dict.fromkeys(filter(None, found)))
    while kinds:
        with suppress(Exception):
            return _derive(name, kinds, described)
        kinds = kinds[1:]
    return _derive(name, (Exception,), described)


def _derive(
    name: str,
    bases: tuple[type, ...],
    described: dict[str, Any],
    namespace: dict[str, Any] | None = None,
) -> Any:
    own = {"__module__": name.rpartition(".")[0], _STANDS_FOR: described, **(namespace or {})}
    return type(_short(name), bases, own)
