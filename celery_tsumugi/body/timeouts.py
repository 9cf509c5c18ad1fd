"""Interrupts a body or a callback at its timeout. The threads pool cannot, and lets it run on."""

import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from celery_tsumugi import compat
from celery_tsumugi.body.attempt import Attempt

T = TypeVar("T")


class Interrupted(BaseException):
    """Not an ``Exception``, so that neither the body nor ``autoretry_for`` swallows it."""


def within_timeout(attempt: Attempt, function: Callable[[], T]) -> T:
    if attempt.timeout_at is None:
        return function()

    def remaining() -> float:
        """Heartbeats move the timeout, and an exchange with the store must not be cut off."""
        return 0.02 if attempt.in_store else (attempt.timeout_at or 0) - attempt.now

    return interrupted_at(remaining, function)


def interrupted_at(remaining: Callable[[], float], function: Callable[[], T]) -> T:
    """Calls the function, and raises `Interrupted` in it once no seconds remain."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading"):
        return _by_greenlet(remaining, function)
    if threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer"):
        return _by_signal(remaining, function)
    return function()


def _by_signal(remaining: Callable[[], float], function: Callable[[], T]) -> T:
    def on_alarm(*_: Any) -> None:
        if (seconds := remaining()) <= 0:
            raise Interrupted
        signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))

    began = time.monotonic()
    other_handler = compat.set_signal_handler(signal.SIGALRM, on_alarm)
    other_delay, other_interval = signal.setitimer(signal.ITIMER_REAL, max(remaining(), 0.001))
    try:
        return function()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        compat.set_signal_handler(signal.SIGALRM, other_handler)
        if other_delay:
            left = max(other_delay - (time.monotonic() - began), 0.001)
            signal.setitimer(signal.ITIMER_REAL, left, other_interval)


def _by_greenlet(remaining: Callable[[], float], function: Callable[[], T]) -> T:
    gevent = sys.modules["gevent"]
    body = gevent.getcurrent()
    running = True
    timer: Any

    def on_alarm() -> None:
        nonlocal timer
        if running and (seconds := remaining()) > 0:
            timer = start(seconds)
        elif running:
            body.throw(Interrupted())

    def start(seconds: float) -> Any:
        started = gevent.get_hub().loop.timer(max(seconds, 0))
        started.start(on_alarm, update=True)
        return started

    timer = start(remaining())
    try:
        return function()
    finally:
        running = False
        timer.close()
