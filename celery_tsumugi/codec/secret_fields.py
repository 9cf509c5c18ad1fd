"""Wraps the plain text in a field that is annotated as secret.

pydantic does not convert a default such as ``key: SecretStr = "abc"``, and a dataclass converts
nothing. Only a wrapped secret stays masked when it is passed on without its annotation.
"""

import typing
from functools import lru_cache
from typing import Any, Union

from pydantic import Secret, SecretBytes, SecretStr

from celery_tsumugi.codec.hints import field_hints, has_fields, has_type, item_hints, split


@lru_cache(maxsize=1024)
def secret_fields(kind: type) -> dict[str, Any]:
    """The fields of a model or a dataclass that may hold a secret, with their annotations."""
    return {name: hint for name, hint in field_hints(kind).items() if _leads_to_secret(hint, [])}


def wrap_secrets(value: Any, hint: Any) -> Any:
    """Does not descend into models and dataclasses; the caller visits their fields."""
    if value is None or has_type(value, hint):
        return value
    kind, arguments = split(hint)
    if kind is Union:
        tried = (wrap_secrets(value, member) for member in arguments)
        return next((each for each in tried if each is not value), value)
    if _is_secret(kind):
        return _wrapped(value, kind)
    if isinstance(value, dict) and has_fields(kind):
        declared = secret_fields(kind)
        items = {key: wrap_secrets(item, declared.get(key, Any)) for key, item in value.items()}
        return value if _same(value.values(), items.values()) else items
    if isinstance(value, dict) and len(arguments) == 2:
        items = {
            wrap_secrets(k, arguments[0]): wrap_secrets(v, arguments[1]) for k, v in value.items()
        }
        return value if _same([*value, *value.values()], [*items, *items.values()]) else items
    if isinstance(value, tuple) and has_fields(kind):
        kind, arguments = tuple, tuple(field_hints(kind).values())
    if isinstance(value, list | tuple | set | frozenset) and arguments:
        members = list(map(wrap_secrets, value, item_hints(kind, arguments, len(value)) or ()))
        return value if _same(value, members) else getattr(value, "_make", type(value))(members)
    return value


def _wrapped(value: object, kind: type) -> object:
    if isinstance(value, Secret | SecretStr | SecretBytes):
        return value
    if issubclass(kind, Secret) or not isinstance(value, str | bytes):
        return Secret(value)
    if issubclass(kind, SecretBytes) and isinstance(value, str):
        return SecretBytes(value.encode(errors="surrogatepass"))
    return SecretStr(value) if isinstance(value, str) else SecretBytes(value)


def _same(before: Any, after: Any) -> bool:
    return all(old is new for old, new in zip(before, after, strict=False))


def _leads_to_secret(hint: Any, seen: list[Any]) -> bool:
    if any(hint is other for other in seen):
        return False
    seen.append(hint)
    kind, arguments = split(hint)
    if kind is typing.Literal:
        return False
    inner = field_hints(kind).values() if has_fields(kind) else ()
    return _is_secret(kind) or any(_leads_to_secret(part, seen) for part in (*arguments, *inner))


def _is_secret(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Secret | SecretStr | SecretBytes)
