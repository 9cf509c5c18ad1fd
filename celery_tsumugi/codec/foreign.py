"""Stores the types that only Celery's JSON serializer knows, by asking it.

These are lazy strings, objects with ``__json__``, and what was given to kombu's ``register_type``.
The codec does not import kombu, so `definition.registry` hands over its two functions.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery_tsumugi.errors import InvalidInputError

UNKNOWN: Any = object()

_write: Callable[[Any], Any] = lambda value: UNKNOWN  # noqa: E731
_read: Callable[[dict[str, Any]], Any] = dict


def use(write: Callable[[Any], Any], read: Callable[[dict[str, Any]], Any]) -> None:
    """They are a JSON encoder's ``default`` and a decoder's ``object_hook``."""
    global _write, _read
    _write, _read = write, read


def written(value: object) -> Any:
    """Gives what the serializer writes in the value's place, or `UNKNOWN`."""
    try:
        return _write(value)
    except TypeError:
        return UNKNOWN
    except Exception as error:
        raise TypeError(f"the encoder of {type(value).__qualname__} raised {error!r}") from error


def marked(data: object) -> list[Any] | None:
    """Gives the marker and the content, if the serializer has a decoder for what it wrote."""
    if type(data) is dict and data.keys() == {"__type__", "__value__"}:
        return [data["__type__"], data["__value__"]]
    return None


def as_plain(data: list[Any]) -> dict[str, Any]:
    return {"__type__": data[0], "__value__": data[1]}


def read(data: list[Any]) -> Any:
    try:
        return _read(as_plain(data))
    except Exception as error:
        raise InvalidInputError(
            f"a stored value of the type {data[0]!r} cannot be read. This process must give that "
            "type to kombu.utils.json.register_type, with a decoder that takes what was stored."
        ) from error


def read_or(data: list[Any], otherwise: object) -> Any:
    with suppress(InvalidInputError):
        return read(data)
    return otherwise


def with_text(value: Any) -> Any:
    """Replaces the lazy strings in plain data, since pydantic takes none for a `str`."""
    if type(value) is dict:
        items = {key: with_text(item) for key, item in value.items()}
        return value if all(items[key] is item for key, item in value.items()) else items
    if type(value) in (list, tuple):
        members = type(value)(map(with_text, value))
        return value if all(a is b for a, b in zip(members, value, strict=True)) else members
    if value is None or isinstance(value, str | int | float):
        return value
    return text if isinstance(text := written(value), str) else value
