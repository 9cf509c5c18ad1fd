"""Tells the kinds of pool apart, and steps in when one stops or replaces a process."""

from collections.abc import Callable
from functools import partial
from typing import Any

from billiard import current_process
from billiard import pool as billiard_pool
from celery.concurrency import solo, thread

from celery_tsumugi.compat.functions import Function

CANCEL_NAMES = "cancel_active_requests", "cancel_all_unacked_requests"


def process_limits() -> tuple[Any, int | None]:
    """This pool process's limits of tasks and of kibibytes. Options can override the settings."""
    worker = getattr(current_process(), "_target", None)
    if isinstance(worker, billiard_pool.Worker):
        return worker.maxtasks, worker.max_memory_per_child
    return None, None


def replace_task_limit(limit: object) -> None:
    """billiard has no hook through which a pool process can ask to be replaced.

    Its loop goes on while ``messages < limit``, and exits as recycled if ``messages == limit``.
    """
    current_process()._target.maxtasks = limit


def kibibytes_in_use() -> int:
    """The figure that billiard compares with ``max_memory_per_child``."""
    kibibytes: int = billiard_pool.mem_rss()
    return kibibytes


def intercept_cold_shutdown(consumer: Any, around: Callable[[Function], object]) -> None:
    """Has Celery call ``around(cancel)`` in place of cancelling tasks in its signal handler.

    It does so from 5.5, under either name, and sends a signal only when it has finished.
    """
    for name in CANCEL_NAMES:
        if cancel := getattr(consumer, name, None):
            setattr(consumer, name, partial(around, cancel))


def postpone_stop(pool: Any) -> Callable[[], object]:
    """Makes ``pool.stop`` do nothing, and returns the real one. The handler calls it next."""
    pool.stop = lambda: None
    return partial(type(pool).stop, pool)


def is_prefork(pool_class: type) -> bool:
    """Celery has no flag for a pool that forks, and a subclass may make processes in other ways."""
    return pool_class.__module__ == "celery.concurrency.prefork"


def is_one_process(pool_class: type) -> bool:
    """Whether it is one of Celery's pools that run their tasks in the main process."""
    modules = {f"celery.concurrency.{name}" for name in ("solo", "thread", "gevent", "eventlet")}
    return any(cls.__module__ in modules for cls in pool_class.__mro__)


def is_gevent(pool: Any) -> bool:
    """Whether it is a gevent pool that can kill a task. Those before Celery 5.5 cannot."""
    return "_pool_map" in vars(pool) and type(pool).__module__ == "celery.concurrency.gevent"


def is_solo(pool: Any) -> bool:
    return isinstance(pool, solo.TaskPool)


def is_threads(pool: Any) -> bool:
    return isinstance(pool, thread.TaskPool)
