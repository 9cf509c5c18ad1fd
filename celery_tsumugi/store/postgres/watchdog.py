"""Breaks a PostgreSQL connection whose server does not answer.

libpq has no timeout for an answer. TCP's timeouts notice a machine that is gone, but not a frozen
server or a stuck proxy. Shutting the socket down wakes any driver, wherever it waits.
"""

import _socket
import _thread
import os
import sys
import time
from contextlib import closing, suppress
from typing import Any

_TICK = 0.2


class Watch:
    """Surrounds one exchange on a socket."""

    expired = False

    def __init__(self, descriptor: int, seconds: float) -> None:
        self.descriptor, self.seconds, self.since = descriptor, seconds, time.monotonic()

    def __enter__(self) -> "Watch":
        _watchdog.add(self)
        return self

    def __exit__(self, *error: object) -> None:
        _watchdog.remove(self)


def has_input(descriptor: int) -> bool:
    """The end of the stream counts too."""
    with closing(_socket.socket(fileno=_socket.dup(descriptor))) as copy:
        # As libpq has it anyway.
        copy.setblocking(False)
        try:
            copy.recv(1, _socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True


def _unpatched(module: Any, name: str) -> Any:
    """Under gevent the watchdog must be a true thread, since psycopg2 blocks all greenlets."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module.__name__, name) if monkey else getattr(module, name)


class _Watchdog:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # Each with a copy of its socket, which belongs to whoever takes it out of here.
        self._watches: dict[Watch, int] = {}
        self._running = _unpatched(_thread, "allocate_lock")()

    def add(self, watch: Watch) -> None:
        try:
            self._watches[watch] = _socket.dup(watch.descriptor)
            if self._running.acquire(blocking=False):
                _unpatched(_thread, "start_new_thread")(self._run, ())
        except BaseException:
            self.remove(watch)
            raise

    def remove(self, watch: Watch) -> None:
        if (copy := self._watches.pop(watch, None)) is not None:
            _socket.close(copy)

    def _run(self) -> None:
        """Ends when there is nothing to watch."""
        sleep, ticked_at = _unpatched(time, "sleep"), time.monotonic()
        while True:
            sleep(_TICK)
            # While this process was frozen, the server's answer could not be taken.
            asleep, ticked_at = time.monotonic() - ticked_at - _TICK, time.monotonic()
            for watch in self._watches.copy():
                watch.since += asleep if asleep > 1 else 0
                if ticked_at > watch.since + watch.seconds:
                    self._expire(watch)
            if not self._watches:
                self._running.release()
                if not (self._watches and self._running.acquire(blocking=False)):
                    return

    def _expire(self, watch: Watch) -> None:
        if (copy := self._watches.pop(watch, None)) is not None:
            watch.expired = True
            with suppress(OSError), closing(_socket.socket(fileno=copy)) as connection:
                connection.shutdown(_socket.SHUT_RDWR)


_watchdog = _Watchdog()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_watchdog.reset)
