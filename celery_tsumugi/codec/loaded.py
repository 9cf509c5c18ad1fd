"""Finds classes among those that are loaded. Nothing is imported, and none of their code runs."""

import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

# By qualified name: how many modules were loaded, and the classes that were found then.
_found: dict[str, tuple[int, list[type]]] = {}


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def at(name: str) -> Any:
    """Gives the class that a loaded module has under this dotted name, or None."""
    module, _, last = name.rpartition(".")
    owner = sys.modules.get(module) or (at(module) if module else None)
    # Not `getattr`, since a module may import on demand.
    found = vars(owner).get(last) if issubclass(type(owner), ModuleType | type) else None
    return found if issubclass(type(found), type) else None


def below(root: type, depth: int = sys.maxsize) -> list[type]:
    """Gives the subclasses down to that depth. Of those with one base, the newest is first."""
    found: dict[int, type] = {}
    level: Iterable[type] = [root]
    while level and depth:
        # `kind.__subclasses__()` would fail for `type` itself.
        lists: Iterable[list[type]] = map(type.__subclasses__, level)
        children = [child for each in lists for child in each[::-1]]
        # By id, since a metaclass may make its classes unhashable.
        new = dict(zip(map(id, children), children, strict=True))
        found |= new
        level, depth = new.values(), depth - 1
    return list(found.values())


def named(qualname: str) -> list[type]:
    modules, kinds = _found.get(qualname, (0, []))
    if modules != len(sys.modules):
        kinds = [kind for kind in below(object) if kind.__qualname__ == qualname]
        # A function may define its class anew at any time, but a module only when it is imported.
        if kinds and all(at(name_of(kind)) is kind for kind in kinds):
            _found[qualname] = len(sys.modules), kinds
    return kinds
