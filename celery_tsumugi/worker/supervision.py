"""Interrupts a callback once nobody waits for its answer, so that it frees its process.

That happens after a cancel, or past `tsumugi_callback_timeout`. `PoolSession` puts `supervised`
around each callback. What cannot be interrupted is left to `pool_monitor`.
"""

import _thread
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from celery_tsumugi import compat
from celery_tsumugi.body.timeouts import Interrupted, interrupting_at
from celery_tsumugi.engine.definitions import Abandoned, CallbackError
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure, is_plumbing
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.transaction import Transaction
from celery_tsumugi.scheduler.core import Scheduler

# Most callbacks have long returned by then, so the store is not asked about them.
CHECK_INTERVAL = 1.0

# The nodes, as in `Note.definition`, whose result has had to wait for the callbacks of the next
# nodes. From then on this process stores their results first.
before_slow_callbacks: set[str] = set()


def is_awaited(scheduler: Scheduler, claims: Mapping[Ref, str]) -> bool:
    """Tells whether the store still has one of the tokens that a callback is called under."""
    texts = scheduler.transact(Transaction(reads=list(map(keys.claimed, claims)))).values
    pairs = zip(claims.values(), texts, strict=True)
    return not claims or any(f'"{token}"' in (text or "") for token, text in pairs)


def close_old_connections() -> None:
    """Does for Django's database connections what the start or the end of a request does."""
    if "django.db" in sys.modules and sys.modules["django.conf"].settings.configured:
        sys.modules["django.db"].close_old_connections()


@contextmanager
def supervised(is_still_awaited: Callable[[], bool]) -> Iterator[None]:
    try:
        with interrupting_at(_Watch(is_still_awaited).remaining):
            yield
    except Interrupted:
        raise Abandoned from None
    except SystemExit as error:
        if is_plumbing(compat.raising_module(error)):
            # One of the worker's signal handlers has raised it.
            raise
        raise CallbackError(Failure.of(error)) from error


class _Watch:
    def __init__(self, is_still_awaited: Callable[[], bool]) -> None:
        self._is_still_awaited = is_still_awaited
        self._check_at = time.monotonic() + CHECK_INTERVAL
        self._is_checking = self._is_abandoned = False

    def remaining(self) -> float:
        """It runs in a signal handler or in gevent's hub, so it must not wait or take a lock."""
        now = time.monotonic()
        if now >= self._check_at and not self._is_checking:
            self._is_checking, self._check_at = True, now + CHECK_INTERVAL
            _thread.start_new_thread(self._check, ())
        return 0 if self._is_abandoned else max(self._check_at - now, 0) / 2 + 0.05

    def _check(self) -> None:
        # If the store cannot tell, the callback goes on.
        with suppress(Exception):
            self._is_abandoned = not self._is_still_awaited()
        self._is_checking = False
