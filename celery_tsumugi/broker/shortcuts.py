"""Fills in the options of ``send_task`` that take Celery longest, where their values are obvious.

Celery would find the same values, and spend a third of the whole call on that.
"""

import os
from functools import lru_cache
from typing import Any

from celery.app.amqp import AMQP
from celery.utils.nodenames import anon_nodename

_SCALARS = frozenset({str, int, float, bool, type(None)})
# Of the stored arguments. It keeps the reprs quick to make.
LONGEST_PAYLOAD = 500


def add(amqp: AMQP, args: Any, kwargs: dict[str, Any], options: dict[str, Any]) -> list[str]:
    """Gives the names of the options that it has added."""
    found = {"origin": _name_of(os.getpid())}
    if _SCALARS.issuperset(map(type, args)) and _is_plain(
        text := repr(args), amqp.argsrepr_maxsize
    ):
        found["argsrepr"] = text
    if _SCALARS.issuperset(map(type, kwargs.values())) and _is_plain(
        text := repr(kwargs), amqp.kwargsrepr_maxsize
    ):
        found["kwargsrepr"] = text
    added = list(found.keys() - options.keys())
    options |= found | options
    return added


def _is_plain(text: str, longest: int | None) -> bool:
    """Celery escapes and shortens in ways of its own."""
    return len(text) < (longest or 0) and "\\" not in text and '"' not in text


@lru_cache(maxsize=1)
def _name_of(pid: int) -> str:
    name: str = anon_nodename()
    return name
