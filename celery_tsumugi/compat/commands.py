"""Hears of the remote control commands that show or change a worker, and send no signal."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any

from celery.worker import control, state

from celery_tsumugi.compat.functions import Function


def before_tasks_reload(consumer: Any, hook: Callable[[], object]) -> None:
    """``worker.reload()`` takes in tasks that were registered since, and sends no signal."""
    update_strategies = consumer.update_strategies

    def patched() -> None:
        hook()
        update_strategies()

    consumer.update_strategies = patched


@cache
def after_limits_change(hook: Callable[[str], object]) -> None:
    """``control.rate_limit`` and ``control.time_limit`` send no signal. It gets the task's name."""

    def patched(command: Function, panel: Any, task_name: Any = None, **arguments: Any) -> Any:
        answer = command(panel, task_name, **arguments)
        hook(str(task_name))
        return answer

    for name in "rate_limit", "time_limit":
        control.Panel.data[name] = partial(patched, control.Panel.data[name])


@cache
def before_stats(hook: Callable[[], object]) -> None:
    """``inspect stats`` sends no signal."""
    stats = control.Panel.data["stats"]

    def patched(panel: Any, **arguments: Any) -> Any:
        hook()
        return stats(panel, **arguments)

    control.Panel.data["stats"] = patched


def add_to_totals(counts: Mapping[str, int]) -> None:
    """Celery adds to them only when its pool accepts a message."""
    state.total_count.update(counts)
    state.all_total_count[0] += sum(counts.values())


def revoked_ids() -> list[object]:
    return list(state.revoked)


def after_revoking(hook: Callable[[Iterable[object]], object]) -> None:
    """Ids come from commands, from other workers and from a state file, and none sends a signal."""
    add, update = state.revoked.add, state.revoked.update

    def patched_add(item: object, *args: Any, **kwargs: Any) -> None:
        add(item, *args, **kwargs)
        hook([item])

    def patched_update(other: Any) -> None:
        update(other)
        hook(other or ())

    state.revoked.add, state.revoked.update = patched_add, patched_update


@cache
def add_to_requests_by_id(more: Callable[[], Mapping[str, Any]]) -> None:
    """``revoke`` and ``query_task`` know only the requests of messages. These come before them.

    A message that is carrying another node is not found under its own id.
    """
    find = control._find_requests_by_id

    def patched(ids: Iterable[str]) -> Iterator[Any]:
        found = more()
        for task_id in ids:
            if task_id in found:
                yield found[task_id]
            else:
                yield from (each for each in find([task_id]) if each not in found.values())

    control._find_requests_by_id = patched
