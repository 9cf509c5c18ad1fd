"""Waiting on a store that cannot notify."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def poll() -> Iterator[Callable[[float], object]]:
    """Each wait is a twentieth of the time waited so far, within bounds."""
    began = time.monotonic()

    def wait(seconds: float) -> None:
        time.sleep(min(seconds, 0.25, max(0.005, (time.monotonic() - began) / 20)))

    yield wait
