"""Checks the tags by which users find a run. Their values are kept and compared as text."""

from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from enum import Enum
from reprlib import repr as brief
from uuid import UUID

from celery_tsumugi.model.names import check_name

MAX_TAGS = 10
MAX_VALUE = 256


def check_tags(given: object, what: str) -> dict[str, str]:
    """A tag whose value is None is left out. Raises ``ValueError``."""
    if not isinstance(given, Mapping):
        kind = type(given).__name__
        raise ValueError(f"{what} must be a dict such as {{'order': 1041}}, not of type {kind}")
    if len(given) > MAX_TAGS:
        raise ValueError(f"{what} may have {MAX_TAGS} entries, not {len(given):,}")
    named = {check_name(name, "a tag's name"): value for name, value in given.items()}
    return {name: _as_text(name, value) for name, value in named.items() if value is not None}


def _as_text(name: str, value: object) -> str:
    if isinstance(value, Enum):
        value = value.value
    if not isinstance(value, str | int | float | Decimal | UUID | date):
        # Not the value itself, which may be a secret.
        raise ValueError(
            f"the tag {name!r} must be text, a number, a UUID, a date or an enum, "
            f"not of type {type(value).__name__}"
        )
    if len(text := str(value)) > MAX_VALUE:
        raise ValueError(f"the tag {name!r} is longer than {MAX_VALUE} characters: {brief(text)}")
    return text
