"""Has a pool process replaced in time, although it runs more nodes than it gets messages.

billiard counts only messages against ``max_tasks_per_child``, and looks at a process's memory only
between them. So we count carried nodes too, and carry no more once a limit is reached.
"""

from typing import Any

from celery_tsumugi import compat


class _TaskAllowance:
    """Stands for ``max_tasks_per_child`` in billiard's loop, which counts only messages."""

    def __init__(self) -> None:
        self.tasks: int | None = None
        self.kibibytes: int | None = None
        self.messages = self.extra = 0

    def __gt__(self, messages: int) -> bool:
        self.messages = messages
        return self.tasks is None or messages + self.extra < self.tasks

    def __eq__(self, messages: Any) -> bool:
        return not self > messages


_allowance = _TaskAllowance()


def take_over_task_limit() -> None:
    """Is called in a new pool process, before its first message."""
    tasks, kibibytes = compat.process_limits()
    if tasks is not _allowance:
        _allowance.tasks, _allowance.kibibytes = tasks, kibibytes
        if tasks:
            compat.replace_task_limit(_allowance)


def count_extra_task() -> None:
    _allowance.extra += 1


def is_process_used_up() -> bool:
    """Whether the pool will replace this process when its current message ends."""
    tasks, kibibytes = _allowance.tasks, _allowance.kibibytes
    if tasks and _allowance.messages + 1 + _allowance.extra >= tasks:
        return True
    return bool(kibibytes and compat.kibibytes_in_use() > kibibytes)
