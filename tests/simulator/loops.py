"""Event loops on simulated time, one for each actor that runs an async body."""

import asyncio
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import greenlet
import pytest

from celery_tsumugi.body import coroutines
from celery_tsumugi.body.steps import branches


class _Loop(asyncio.BaseEventLoop):
    """Where a real one waits for its sockets, this lets the other actors take their turns."""

    def __init__(self, world):
        super().__init__()
        self.world, self._selector = world, self
        # A float cannot tell much closer times apart.
        self._clock_resolution = 1e-6

    def time(self):
        return self.world.now

    def select(self, timeout):
        if timeout is None:
            self.world.fail("an event loop waits for nothing")
        if timeout != 0:
            self.world.sleep(timeout or 0)

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass

    def set_default_executor(self, executor):
        """Shutting one down takes a real thread."""

    def call_exception_handler(self, context):
        """The coroutines of a crashed process are left as they were."""


@contextmanager
def simulated_loops(world):
    trace, hooks = greenlet.gettrace(), sys.get_asyncgen_hooks()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(asyncio, "new_event_loop", partial(_Loop, world))
        patch.setattr(coroutines, "has_django", lambda: False)
        patch.setattr(branches, "time", SimpleNamespace(monotonic=world.clock))
        patch.setattr(branches, "_POLL", 0.05)
        coroutines._give_each_greenlet_its_loop.__wrapped__()
        try:
            yield
        finally:
            greenlet.settrace(trace)
            # Each loop puts back the hooks that it found, which may be another's.
            sys.set_asyncgen_hooks(*hooks)
