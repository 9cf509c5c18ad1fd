"""Keeps the context of a run's caller among the run's headers, and puts it into each message.

The *context* is the headers that libraries add to a message for whoever sends it: a user, a tenant
or a trace. `sampling` finds them when the run starts. The libraries add theirs to each later
message too, for a sender who is nobody, so the stored values go over those after all hooks.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from celery_tsumugi.codec.values import dumps, loads

Headers = Mapping[str, Any]

# The header that lists the context's names. It stays in the store.
_NAMES = "tsumugi_context"


def join(given: Headers | None, context: Headers) -> Headers | None:
    """Gives a run's headers. Those that the caller has given by name come before the context."""
    return {**context, **(given or {}), _NAMES: sorted(context)} if context else given


def split(headers: Headers | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Gives copies of the two parts of a run's headers: the ordinary ones, and the context."""
    ordinary: dict[str, Any] = {}
    context: dict[str, Any] = {}
    if headers:
        names = found if isinstance(found := headers.get(_NAMES), list) else ()
        for name, value in headers.items():
            if name != _NAMES:
                copy = value if type(value) is str else loads(dumps(value))
                (context if name in names else ordinary)[name] = copy
    return ordinary, context


def restore(headers: dict[str, Any], context: Headers) -> None:
    """A header that is a dict may have entries of the message's own, and keeps them."""
    for name, value in context.items():
        found = headers.get(name)
        is_merged = isinstance(found, dict) and isinstance(value, dict)
        copy: Any = value if type(value) is str else deepcopy(value)
        headers[name] = {**headers[name], **copy} if is_merged else copy
