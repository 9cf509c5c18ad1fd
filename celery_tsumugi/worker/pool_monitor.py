"""Watches the processes of a prefork pool through their scratchpads. The keeper calls it.

A slow callback must neither delay the result of the node before it, nor keep its process for ever.
So the monitor stores a result that has waited too long. It also kills a process that stays in a
callback which nobody waits for: a callback that is blocked in C code cannot be interrupted.
"""

import logging
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import attempts
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.outcomes import Succeeded
from celery_tsumugi.scheduler.core import Scheduler
from celery_tsumugi.scheduler.session import Rule
from celery_tsumugi.worker.background import Background
from celery_tsumugi.worker.pool import CHECK_INTERVAL, before_slow_callbacks, is_awaited
from celery_tsumugi.worker.scratchpads import RESULT_WAIT, Note, Scratchpad

logger = logging.getLogger("celery_tsumugi")

# The seconds that a process gets to leave a callback by itself, once nobody waits for it.
_GRACE = 3.0
_KILLED = (
    "Killed pool process %d. It was stuck in a callback %s %s that nobody waits for any more, "
    "and could not be interrupted."
)


class PoolMonitor:
    def __init__(
        self, scheduler: Scheduler, scratchpads: list[Scratchpad], background: Background
    ) -> None:
        self._scheduler = scheduler
        self._scratchpads = scratchpads
        self._background = background
        self._reported_tokens: set[str] = set()
        self._check_at = 0.0
        # Since when nobody has waited for a callback, by its process and the time when it began.
        self._abandoned: dict[tuple[int, float], float] = {}

    def late_results(self) -> Iterator[Rule[None]]:
        """Yields a rule for each result that has waited too long on a scratchpad, to store it."""
        since = time.monotonic() - RESULT_WAIT
        notes = filter(None, (scratchpad.note.read() for scratchpad in self._scratchpads))
        late = {note.token: note for note in notes if note.token and note.saved_at < since}
        for token, note in late.items():
            if token not in self._reported_tokens:
                yield partial(store_saved_result, note)
        self._reported_tokens = set(late)

    def kill_stuck_processes(self) -> None:
        now = time.monotonic()
        if now < self._check_at:
            return
        self._check_at = now + CHECK_INTERVAL
        abandoned = {}
        for scratchpad in self._scratchpads:
            call = pid, began = scratchpad.note.writer, scratchpad.callback_began[0]
            if not (pid and 0 < began < now - CHECK_INTERVAL and (note := scratchpad.note.read())):
                continue
            if not is_awaited(self._scheduler, {Ref(*ref): token for ref, token in note.claims}):
                abandoned[call] = self._abandoned.get(call, now)
                if now - abandoned[call] >= _GRACE:
                    self._kill(scratchpad, note, pid, began)
        self._abandoned = abandoned

    def _kill(self, scratchpad: Scratchpad, note: Note, pid: int, began: float) -> None:
        if note.definition:
            # The process that replaces this one inherits it.
            before_slow_callbacks.add(note.definition)
        with suppress(ProcessLookupError), stopped(pid):
            if (scratchpad.note.writer, scratchpad.callback_began[0]) == (pid, began):
                os.kill(pid, signal.SIGKILL)
                # The pool may take seconds to notice the death.
                scratchpad.callback_began[0] = 0
                place = "after" if note.token else "of", note.subject
                self._background.submit("log", partial(logger.error, _KILLED, pid, *place))


@contextmanager
def stopped(pid: int) -> Iterator[None]:
    """Keeps a process from going on to other work between our last look and a signal."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def store_saved_result(note: Note, draft: Draft) -> None:
    outcome = Succeeded(note.result, undoable=note.undoable)
    attempts.report(draft, note.ref.owner, note.ref.part, note.token, outcome)
