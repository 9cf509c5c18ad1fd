"""Spares ``send_task`` slow work whose outcome we know, or do not need."""

import os
from collections.abc import Mapping
from functools import cache
from typing import Any

from celery.utils.nodenames import anon_nodename


class UnseenResult:
    """In place of a result that nobody gets. A real one is slow to make."""

    def __init__(self, task_id: str) -> None: ...


def add_defaults(options: dict[str, Any], kwargs: Mapping[str, Any]) -> None:
    """Celery would take a fifth of the whole call to find these."""
    options.setdefault("origin", _name_of(os.getpid()))
    if not kwargs:
        options.setdefault("kwargsrepr", "{}")


@cache
def _name_of(pid: int) -> str:
    name: str = anon_nodename()
    return name
