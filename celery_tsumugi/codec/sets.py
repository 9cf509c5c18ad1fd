"""Sets that give their members in the same order in every process.

Python orders a set by hashes, and most hashes differ between processes. A replay that numbers its
steps while it walks a set would then do some items twice and others never. So a stored set comes
back as a subclass that keeps the stored order, and so does what its own methods make of it.
"""

import dataclasses
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import Any

from pydantic import BaseModel

_NUMBERS = frozenset({int, bool})
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_MAKING = ["copy", "union", "intersection", "difference", "symmetric_difference"]
_OPERATORS = "or", "and", "sub", "xor"
_CHANGING = ["clear", "intersection_update", "difference_update", "symmetric_difference_update"]


class StableSet(set[Any]):
    __slots__ = ("_order",)

    def __init__(self, members: Iterable[Any] = ()) -> None:
        self._order = dict.fromkeys(members)
        super().__init__(self._order)

    def __iter__(self) -> Iterator[Any]:
        if len(self._order) != len(self):
            # Code in C has changed it, without calling our methods.
            self._order = _order_of(self, self._order)
        return iter(self._order)

    def __repr__(self) -> str:
        return f"{{{repr(list(self))[1:-1]}}}" if self else "set()"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)

    def add(self, member: Any) -> None:
        super().add(member)
        self._order[member] = None

    def update(self, *others: Iterable[Any]) -> None:
        for other in others:
            for member in _sorted(other) if type(other) in (set, frozenset) else other:
                self.add(member)

    def discard(self, member: Any) -> None:
        if member in self:
            self.remove(member)

    def remove(self, member: Any) -> None:
        super().remove(member)
        self._order.pop(frozenset(member) if isinstance(member, set) else member, None)

    def pop(self) -> Any:
        if not self:
            return super().pop()
        iter(self)
        member, _ = self._order.popitem()
        super().remove(member)
        return member


class StableFrozenSet(frozenset[Any]):
    __slots__ = ("_order",)
    _order: dict[Any, None]

    def __new__(cls, members: Iterable[Any] = ()) -> "StableFrozenSet":
        order = dict.fromkeys(members)
        made = super().__new__(cls, order)
        made._order = order
        return made

    def __iter__(self) -> Iterator[Any]:
        return iter(self._order)

    def __repr__(self) -> str:
        return f"frozenset({{{repr(list(self))[1:-1]}}})" if self else "frozenset()"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)


def _making(method: Callable[..., Any]) -> Callable[..., Any]:
    def make(self: Any, *others: Any) -> Any:
        if (made := method(self, *others)) is NotImplemented:
            return made
        return (StableSet if isinstance(made, set) else StableFrozenSet)(_order_of(made, self))

    return make


def _changing(method: Callable[..., Any]) -> Callable[..., Any]:
    def change(self: StableSet, *others: Any) -> Any:
        result = method(self, *others)
        self._order = _order_of(self, self._order)
        return result

    return change


for _name in _MAKING + [f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")]:
    setattr(StableSet, _name, _making(getattr(set, _name)))
    setattr(StableFrozenSet, _name, _making(getattr(frozenset, _name)))
for _name in _CHANGING + [f"__i{name}__" for name in _OPERATORS]:
    setattr(StableSet, _name, _changing(getattr(set, _name)))


def read_set(members: list[Any]) -> set[Any]:
    return set(members) if _is_stable_anyway(members) else StableSet(members)


def read_frozenset(members: list[Any]) -> frozenset[Any]:
    return frozenset(members) if _is_stable_anyway(members) else StableFrozenSet(members)


def _is_stable_anyway(members: list[Any]) -> bool:
    """An integer has the same hash everywhere."""
    return bool(members) and _NUMBERS.issuperset(map(type, members))


def _order_of(members: Any, earlier: Iterable[Any]) -> dict[Any, None]:
    """Those that were there keep their order, and new ones follow."""
    order = {member: None for member in earlier if member in members}
    return order | dict.fromkeys(_sorted(set(members).difference(order)))


def _sorted(members: Iterable[Any]) -> list[Any]:
    return sorted(members, key=_sort_key)


def _sort_key(member: object) -> str:
    if isinstance(member, frozenset):
        return repr(sorted(map(_sort_key, member)))
    if isinstance(member, tuple):
        return repr(list(map(_sort_key, member)))
    return repr(member) if isinstance(member, str) else _ADDRESS.sub("", repr(member))


def stabilize(value: Any, seen: set[int] | None = None) -> Any:
    """Replaces the plain sets in a value that validation has made. It changes the value."""
    kind: Any = type(value)
    if kind in (str, int, float) or value is None or isinstance(value, Enum):
        return value
    seen = set() if seen is None else seen
    if kind in (set, frozenset):
        members = _sorted(stabilize(member, seen) for member in value)
        return read_set(members) if kind is set else read_frozenset(members)
    if isinstance(value, tuple):
        items = [stabilize(item, seen) for item in value]
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_same else tuple.__new__(kind, items)
    if id(value) not in seen:
        seen.add(id(value))
        _stabilize_parts(value, seen)
    return value


def _stabilize_parts(value: Any, seen: set[int]) -> None:
    if isinstance(value, BaseModel):
        value = vars(value)
    if isinstance(value, dict | list | deque):
        for place, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (stable := stabilize(item, seen)) is not item:
                value[place] = stable
    elif dataclasses.is_dataclass(type(value)):
        for field in dataclasses.fields(value):
            item = getattr(value, field.name, None)
            if (stable := stabilize(item, seen)) is not item:
                object.__setattr__(value, field.name, stable)
