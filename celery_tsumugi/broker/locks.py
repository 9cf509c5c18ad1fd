"""Reads and releases the lock that an ``apply_async`` override has taken.

The tasks of celery_once and celery_singleton are recognised by their methods, so that neither
package is imported. For any other override, we call the task's ``after_return`` hook.
"""

import logging
import re
from contextlib import suppress

from celery import Task, states

from celery_tsumugi.broker.changes import Arguments

logger = logging.getLogger("celery_tsumugi")

_DECLINING = re.compile("Already|Duplicate|Lock")


def is_decline(error: Exception) -> bool:
    """Whether an override's exception says that another call holds the lock."""
    return any(_DECLINING.search(kind.__name__) for kind in type(error).__mro__)


def holds_task_id(task: Task) -> bool:
    """Whether the lock is marked with the id of its message."""
    return hasattr(type(task), "singleton_backend")


def holder(task: Task, arguments: Arguments) -> str | None:
    """What marks the lock's holder; empty if the lock is free, and None if it cannot be read."""
    if holds_task_id(task):
        return str(task.get_existing_task_id(task.generate_lock(task.name, *arguments)) or "")
    if client := getattr(getattr(task, "once_backend", None), "redis", None):
        return str(client.get(task.get_key(*arguments)) or "")
    return None


def mark(task: Task, arguments: Arguments) -> str | None:
    """As `holder`, but None also if the lock's server fails."""
    with suppress(Exception):
        return holder(task, arguments)
    return None


def release(task: Task, task_id: str, own_mark: str | None, arguments: Arguments) -> None:
    """Releases the lock of a message whose hooks will never run, unless another holds it now."""
    try:
        if (found := holder(task, arguments)) is None:
            task.after_return(states.REVOKED, None, task_id, *arguments, None)
        elif found and found in (own_mark, task_id):
            if holds_task_id(task):
                task.release_lock(*arguments)
            else:
                task.once_backend.clear_lock(task.get_key(*arguments))
    except Exception:
        logger.exception("Could not release the lock of task %s[%s].", task.name, task_id)
