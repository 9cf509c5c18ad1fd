"""Checks the node option ``celery_options``, and the headers that users give a run or a node."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any

from celery_tsumugi.codec import sizes
from celery_tsumugi.model.names import check_count, check_seconds, check_time, suggestion

_MAX_JSON = 16_384
# Those of Celery's messages and requests, in any version.
CELERY_HEADERS = frozenset(
    """args argsrepr callbacks called_directly chain children chord compression correlation_id
    delivery_info errbacks eta expires group group_index headers hostname id ignore_result is_eager
    kwargs kwargsrepr lang logfile loglevel origin parent_id properties replaced_task_nesting
    reply_to retries root_id shadow soft_time_limit stamped_headers stamps task taskset time_limit
    timelimit utc""".split()  # noqa: SIM905
)
# The options that would fight the run, and what to do instead.
_REFUSED = {
    "countdown": "use the node option delay",
    "eta": "use the node option delay, or at= for a run",
    "link": "add a node with after=",
    "link_error": 'add a node with trigger="failure"',
    "task_id": "each node has its own, which NodeStatus.task_id gives",
    "queue": "use the node option queue",
    "retries": "use the node option max_attempts",
    "ignore_result": "the run keeps a node's result, and NodeStatus.result gives it",
}


def check_celery_options(given: object, what: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ValueError(f"{what} must be a dict of options for apply_async")
    for name in given:
        if name in _REFUSED:
            raise ValueError(f"{what} cannot have {name!r}: {_REFUSED[name]}")
        if name not in _CHECKS:
            raise ValueError(
                f"{what} has an unknown option {name!r}{suggestion(str(name), _CHECKS)}"
            )
    return {
        name: None if value is None else _CHECKS[name](value, f"{name} in {what}")
        for name, value in given.items()
    }


def check_headers(headers: object, what: str) -> dict[str, Any] | None:
    if not isinstance(headers, Mapping) or not all(isinstance(name, str) for name in headers):
        raise ValueError(f"{what} must be a dict with string keys")
    if taken := headers.keys() & CELERY_HEADERS:
        raise ValueError(f"the header {min(taken)!r} is Celery's own; choose another name")
    return _check_json(dict(headers), what) or None


def _check_json(value: object, what: str) -> Any:
    too_large = f"{what} may take at most {_MAX_JSON} bytes; put data in the input"
    try:
        text = json.dumps(sizes.SizeCounter(_MAX_JSON).add(value), allow_nan=False)
    except sizes.OverLimitError:
        raise ValueError(too_large) from None
    except TypeError as error:
        raise ValueError(f"{what} may hold only JSON's types: {error}") from None
    if len(text) > _MAX_JSON:
        raise ValueError(too_large)
    return json.loads(text)


def _check_string(value: object, what: str) -> Any:
    if not isinstance(value, str):
        raise ValueError(f"{what} must be a string, not a {type(value).__name__}")
    return _check_json(value, what)


def _check_expires(value: object, what: str) -> float | str:
    if isinstance(value, datetime):
        check_time(value, what)
        return value.isoformat()
    return check_seconds(value, what)


_CHECKS: dict[str, Callable[[object, str], Any]] = {
    "time_limit": check_seconds,
    "soft_time_limit": check_seconds,
    "expires": _check_expires,
    "priority": partial(check_count, least=0, most=255),
    "headers": check_headers,
    **dict.fromkeys(("routing_key", "exchange", "exchange_type", "shadow"), _check_string),
    **dict.fromkeys(("argsrepr", "kwargsrepr", "serializer", "compression"), _check_string),
    **dict.fromkeys(("delivery_mode", "mandatory", "timeout", "confirm_timeout"), _check_json),
    # For SQS.
    **dict.fromkeys(("MessageGroupId", "message_attributes"), _check_json),
}
