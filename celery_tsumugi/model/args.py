"""A task's arguments, and their stored form."""

import json
from collections.abc import Sequence
from typing import Any, Generic, ParamSpec

from celery_tsumugi.codec.restoring import restore_text
from celery_tsumugi.codec.values import Stored, dumps, encode

P = ParamSpec("P")


class Args(Generic[P]):
    """The arguments of one call of a task. Type checkers match them to its signature."""

    def __init__(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        self.args: tuple[Any, ...] = args
        self.kwargs: dict[str, Any] = kwargs

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Args) and (self.args, self.kwargs) == (other.args, other.kwargs)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        parts = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        return f"Args({', '.join(parts)})"


def encode_payload(
    arguments: Args[...], names: Sequence[str], limit: int, what: str, *, validated: bool = False
) -> str:
    """``names`` are those of the positional parameters, so that any reader can show them."""
    parts = [list(arguments.args), arguments.kwargs, list(names)]
    return encode(parts, limit, what, validated=validated)


def decode_payload(text: str, hint: Any = Any) -> tuple[list[Any], dict[str, Any]]:
    """Objects of the classes that ``hint`` leads to are restored."""
    args, kwargs, _ = restore_text(text, hint)
    return args, kwargs


def only_argument(text: str) -> Stored:
    return Stored(dumps(json.loads(text)[0][0]))


def by_name(args: Sequence[Any], names: Sequence[str]) -> dict[str, Any]:
    """Positional arguments whose names are unknown stand as a list under ``args``."""
    unnamed = {"args": args[len(names) :]} if len(args) > len(names) else {}
    return {**dict(zip(names, args, strict=False)), **unnamed}
