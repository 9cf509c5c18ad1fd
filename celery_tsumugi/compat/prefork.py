"""Mends faults of Celery's prefork pool that would hang a worker, or the runs that it serves.

Each shows when a pool process dies, the broker reconnects or the worker stops, at a bad moment.
None has a hook, so the patches are on the pool's own methods.
"""

import time
from contextlib import suppress
from functools import cache, wraps
from typing import Any

from celery.concurrency.asynpool import AsynPool, ResultHandler

from celery_tsumugi.compat.functions import Function

# In seconds. A process that takes longer has closed its files, and lives on.
_LONGEST_EXIT = 0.1


@cache
def mend_prefork_pool() -> None:
    _patch(AsynPool, "destroy_queues", _destroy_queues)
    _patch(AsynPool, "_event_process_exit", _on_process_exit)
    _patch(ResultHandler, "_recv_message", _read_result)
    _patch(ResultHandler, "_flush_outqueue", _flush_at_shutdown)
    _patch(AsynPool, "process_flush_queues", _flush_after_exit)


def _patch(cls: type, name: str, around: Function) -> None:
    original = getattr(cls, name)
    setattr(cls, name, wraps(original)(lambda *args: around(original, *args)))


def _destroy_queues(original: Function, pool: Any, queues: Any, process: Any) -> Any:
    """Keeps the main process from reading a job that it has written for a pool process.

    When a process dies with a job, Celery closes its pipes, but keeps the number of one in the
    index of result pipes. After a reconnect to the broker it reads from that number again. If a
    new process's job pipe has it by then, that job is never run, and the worker holds it for ever.
    """
    index = pool._fileno_to_outq
    for number in [number for number, owner in index.items() if owner is process]:
        del index[number]
    return original(pool, queues, process)


def _on_process_exit(original: Function, pool: Any, hub: Any, process: Any) -> None:
    """Waits for the exit code, which comes a moment after the process's files have closed.

    Celery looks once, and then only after up to 5 s. Meanwhile a time limit may take the blame for
    the death, and a reconnect stops the worker.
    """
    give_up = time.monotonic() + _LONGEST_EXIT
    while process.exitcode is None and time.monotonic() < give_up:
        time.sleep(0.001)
    original(pool, hub, process)


# A result with a traceback is often larger than its pipe, so a generator reads it in parts. Only
# the event loop holds that, until the next reconnect. Any other reader would take the middle of
# the result for the start of the next, and hang or fail to unpickle it.


def _read_result(
    original: Function, handler: Any, add_reader: Function, number: int, callback: Function
) -> Any:
    process = handler.fileno_to_outq[number]
    if not _is_half_read(process):
        process._tsumugi_reading = original(handler, add_reader, number, callback)
    return process._tsumugi_reading


def _flush_at_shutdown(
    original: Function, handler: Any, number: int, remove: Function, index: Any, callback: Function
) -> Any:
    """Celery calls it again until the pool has no job or no process left."""
    if not _is_half_read(process := index.get(number)):
        return original(handler, number, remove, index, callback)
    return _read_on(process)


def _flush_after_exit(original: Function, pool: Any, process: Any) -> None:
    if _is_half_read(process):
        _read_on(process)
    original(pool, process)


def _is_half_read(process: Any) -> bool:
    reading = getattr(process, "_tsumugi_reading", None)
    # The number of a closed pipe may be another file's by now.
    return reading is not None and reading.gi_suspended and not process.outq._reader.closed


def _read_on(process: Any) -> None:
    with suppress(StopIteration, OSError, EOFError):
        while process.outq._reader.poll(0.01):
            next(process._tsumugi_reading)
