"""Runs the coroutine of an ``async def`` task or step to its end, on the calling thread.

Another thread would not do: Celery's request and gevent's sockets belong to this one.
"""

import asyncio
import inspect
import sys
from asyncio import events
from functools import cache
from typing import Any


def run_to_end(value: Any) -> Any:
    if not inspect.iscoroutine(value):
        return value
    if "gevent.monkey" in sys.modules:
        _give_each_greenlet_its_loop()
    # An async workflow's own loop is blocked meanwhile, as it does during any other step.
    outer = events._get_running_loop()
    events._set_running_loop(None)
    try:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(value)
    finally:
        events._set_running_loop(outer)


@cache
def _give_each_greenlet_its_loop() -> None:
    """asyncio knows of one running loop in each thread."""
    greenlet = sys.modules["greenlet"]

    def on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        origin, target = greenlets
        origin.tsumugi_loop = events._get_running_loop()
        events._set_running_loop(getattr(target, "tsumugi_loop", None))
        if earlier:
            earlier(event, greenlets)

    earlier = greenlet.settrace(on_switch)
