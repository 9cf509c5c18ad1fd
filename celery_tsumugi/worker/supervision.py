"""Runs a callback in a pool process with the care that Celery gives a task.

It is interrupted once nobody waits for its answer, such as after a cancel or past
`tsumugi_callback_timeout`, so that it frees its process.
"""

import _thread
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from celery_tsumugi.body.timeouts import Interrupted, interrupting_at
from celery_tsumugi.engine.definitions import Abandoned, CallbackError
from celery_tsumugi.model.failure import Failure, is_users

# Most callbacks have long returned by then, so the store is not asked about them.
CHECK_INTERVAL = 1.0


def close_old_connections() -> None:
    """Does for Django's database connections what the start or the end of a request does."""
    if "django.db" in sys.modules and sys.modules["django.conf"].settings.configured:
        sys.modules["django.db"].close_old_connections()


@contextmanager
def supervised(is_wanted: Callable[[], bool]) -> Iterator[None]:
    try:
        with interrupting_at(_Watch(is_wanted).remaining):
            yield
    except Interrupted:
        raise Abandoned from None
    except SystemExit as error:
        if not is_users(error):
            raise
        raise CallbackError(Failure.of(error)) from error


class _Watch:
    def __init__(self, is_wanted: Callable[[], bool]) -> None:
        self._is_wanted = is_wanted
        self._check_at = time.monotonic() + CHECK_INTERVAL
        self._is_checking = self._is_abandoned = False

    def remaining(self) -> float:
        """Runs in a signal handler or in gevent's hub, so it must neither wait nor take a lock."""
        now = time.monotonic()
        if now >= self._check_at and not self._is_checking:
            self._is_checking, self._check_at = True, now + CHECK_INTERVAL
            _thread.start_new_thread(self._check, ())
        return 0 if self._is_abandoned else max(self._check_at - now, 0) / 2 + 0.05

    def _check(self) -> None:
        # If the store cannot tell, the callback goes on.
        with suppress(Exception):
            self._is_abandoned = not self._is_wanted()
        self._is_checking = False
