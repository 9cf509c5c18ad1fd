"""Keeps what a custom ``amqp`` class takes from its caller, such as a tenant, with the right run.

Any thread of any process may send a node's message, also while it works for another run. So the
headers that the class adds for the caller of ``start()`` are stored with the run, and all later
messages are made on a new thread, which belongs to no caller.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from celery import Celery, uuid
from celery.app.amqp import AMQP

from celery_tsumugi import telemetry
from celery_tsumugi.model.messages import Message
from celery_tsumugi.model.records import RunRecord

T = TypeVar("T")

_starting: ContextVar[str | None] = ContextVar("tsumugi_starting", default=None)


@contextmanager
def starting(
    app: Celery, name: str, run_id: str, headers: Mapping[str, Any] | None
) -> Iterator[Mapping[str, Any] | None]:
    """Surrounds the start of a run, and gives the run's headers."""
    if type(app.amqp) is not AMQP:
        headers = {**_callers_headers(app, name), **(headers or {})} or None
    token = _starting.set(run_id)
    try:
        yield headers
    finally:
        _starting.reset(token)


def is_callers(message: Message) -> bool:
    """Whether this thread is starting the message's run, or a run above that."""
    entry, run_id = message.entries[0], _starting.get()
    return run_id is not None and (
        run_id == entry.run_id or run_id in RunRecord.unpack(entry.run_record).under
    )


def send(app: Celery, message: Message, send_task: Callable[[], T]) -> T:
    if type(app.amqp) is AMQP or is_callers(message):
        return send_task()

    def in_its_trace() -> T:
        tracing = telemetry.tracing()
        with tracing.within(message.headers) if tracing else nullcontext():
            return send_task()

    with ThreadPoolExecutor(1, "tsumugi-send") as thread:
        return thread.submit(in_its_trace).result()


def _callers_headers(app: Celery, name: str) -> dict[str, Any]:
    def added() -> dict[str, Any]:
        made = app.amqp.create_task_message(uuid(), name, (), {}).headers
        return {key: value for key, value in made.items() if key not in celerys}

    celerys = AMQP.as_task_v2(app.amqp, uuid(), name).headers
    # What differs between two messages belongs to the message, and not to the caller.
    first, second = added(), added()
    headers = {}
    for key, value in first.items():
        if second.get(key) == value:
            with suppress(TypeError, ValueError):
                headers[key] = json.loads(json.dumps(value, default=str, allow_nan=False))
    return headers
