"""Converts values to and from JSON, for the admin, the REST API and the command line.

Whatever they show of a run must pass through `plain` or `plain_text`, which mask secrets.
"""

import base64
import dataclasses
import json
import math
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from enum import Enum
from typing import Any

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from celery_tsumugi.api.status import Box, LogLine, NodeStatus, RunStatus, counts_of_children
from celery_tsumugi.codec.hints import is_secret
from celery_tsumugi.codec.numbers import read_float
from celery_tsumugi.codec.secret_fields import secret_fields, wrap_secrets
from celery_tsumugi.errors import InvalidInputError
from celery_tsumugi.model.canvas import ERRBACKS
from celery_tsumugi.model.failure import mask_passwords
from celery_tsumugi.model.shape import Kind

__all__ = [
    "COUNTS_NOTE",
    "MASK",
    "counts_of_children",
    "largest_units",
    "parse_json",
    "plain",
    "plain_text",
    "seconds_between",
    "seconds_taken",
    "shortened",
    "title_of",
    "tone_of",
    "worded_counts",
]

MASK = "**********"
# Goes beside the counts of a run with canvases. The store counts nodes by state and not by kind,
# so only a scan of the run could count its tasks alone.
COUNTS_NOTE = "chains and groups count too"
# Python refuses to print very long decimal numbers.
_MAX_BITS = 2000


def parse_json(text: str | bytes) -> Any:
    """As ``json.loads``, but a number keeps its digits until an input's type has been applied.

    So a `Decimal` gets it exactly, and all else gets a float. Raises `InvalidInputError`.
    """
    if isinstance(text, str):
        # In bytes, `loads` itself finds the encoding and skips a byte order mark.
        text = text.removeprefix("\ufeff")
    try:
        return json.loads(text, parse_float=read_float)
    except UnicodeDecodeError:
        raise InvalidInputError("it is neither UTF-8 nor UTF-16; save it as UTF-8") from None
    except RecursionError:
        raise InvalidInputError("it is nested too deeply") from None
    except ValueError as error:
        raise InvalidInputError(str(error)) from None


def plain(value: Any) -> Any:
    """Returns JSON's types, with secrets masked. Times become ISO 8601, and bytes base64."""
    match value:
        case SecretStr() | SecretBytes() | Secret():
            return MASK
        case Enum():
            return plain(value.value)
        case LogLine():
            return {"at": plain(value.at), "attempt": value.attempt, "text": plain_text(value)}
        case str():
            return plain_text(value)
        case None | int():
            return hex(value) if value and value.bit_length() > _MAX_BITS else value
        case float():
            return float(value) if math.isfinite(value) else str(float(value))
        case timedelta():
            return value.total_seconds()
        case bytes() | bytearray():
            return base64.b64encode(value).decode()
        case Mapping():
            return {_key(key): plain(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(plain, value))
        case set() | frozenset():
            return sorted(map(plain, value), key=json.dumps)
        case RootModel():
            return plain(_field(value, "root", value.root))
        case BaseModel():
            fields = type(value).model_fields.items()
            hidden = {
                name for name, field in fields if field.exclude or is_secret(field.annotation)
            }
            return {
                name: MASK
                if name in hidden and item is not None
                else plain(_field(value, name, item))
                for name, item in value
            }
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name: plain(_field(value, name, getattr(value, name))) for name in names}
    return plain(to_jsonable_python(value, fallback=str))


def _field(owner: Any, name: str, item: object) -> object:
    kind: Any = type(owner)
    return wrap_secrets(item, secret_fields(kind).get(name, Any))


def plain_text(text: str) -> str:
    """Masks the passwords in URLs, and escapes lone surrogates, which UTF-8 cannot carry."""
    return mask_passwords(text).encode(errors="backslashreplace").decode()


def _key(key: object) -> str:
    shown = plain(key)
    return shown if isinstance(shown, str) else json.dumps(shown)


def shortened(line: str, most: int) -> str:
    """Cuts a line. Mask it first, since half a URL no longer looks like one."""
    return line if len(line) <= most else f"{line[: most - 1]}…"


def tone_of(status: RunStatus | NodeStatus | Box) -> str:
    """Names a colour: the state in lower case, or ``partial`` if it completed with failures.

    Cancelled children count as such here, since their work is missing too.
    """
    if isinstance(status, Box):
        failed = status.counts.get("failed") or status.counts.get("cancelled")
        if status.node.child_run_id:
            failed = status.node.failed_children or status.node.cancelled_children
    else:
        failed = status.failed_children or status.cancelled_children
    return "partial" if status.state == "COMPLETED" and failed else status.state.lower()


def title_of(box: Box) -> str:
    """Says what a box of a canvas runs, such as ``errback: alert`` or ``group of 90: resize…``."""
    title = plain_text(box.task or "").rpartition(".")[2]
    if box.task == ERRBACKS:
        return "calls the errbacks"
    size = sum(box.counts.values())
    if box.node.kind is Kind.GROUP:
        title = f"group of {size:,}" + (title and f": {title}…")
    elif box.node.kind is Kind.CHAIN:
        title = f"{size:,} step{'s' * (size > 1)}" if size else "canvas"
    return f"{box.role}: {title}" if box.role else title


def worded_counts(box: Box) -> list[str]:
    """Such as ``["7/9", "1 failed", "1 skipped"]``. The fraction is of those that completed."""
    counts = dict(box.counts)
    if hidden := counts.pop("not shown", 0):
        return [f"{hidden:,} more below"]
    words = [f"{counts.get('completed', 0):,}/{sum(counts.values()):,}"] if counts else []
    others = {word: counts.get(word) for word in ("failed", "cancelled", "skipped")}
    others["added"] = box.added
    return words + [f"{count:,} {word}" for word, count in others.items() if count]


def seconds_between(start: datetime, end: datetime | None) -> float:
    """With no end it counts until now. It is never negative, though clocks may differ."""
    return max(0, ((end or datetime.now(UTC)) - start).total_seconds())


def seconds_taken(status: RunStatus | NodeStatus) -> float | None:
    """Its duration so far, without the time that it has waited for resumes."""
    if status.started_at is None:
        return None
    whole = seconds_between(status.started_at, status.finished_at)
    return max(0, whole - status.idle_seconds)


def largest_units(seconds: float) -> tuple[int, str, int, str]:
    """A minute or more as two amounts with their units, such as ``(3, "h", 20, "min")``."""
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return days, "d", hours, "h"
    return (hours, "h", minutes, "min") if hours else (minutes, "min", seconds, "s")
