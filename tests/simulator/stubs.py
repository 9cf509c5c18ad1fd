"""Puts the worker's code on simulated time, and shrinks the engine's pieces."""

import logging
import sys
import traceback
from concurrent.futures import Future
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from celery import uuid
from greenlet import GreenletExit, getcurrent

from celery_tsumugi.body import attempt, execution
from celery_tsumugi.body.steps import step
from celery_tsumugi.definition.canvas import planning
from celery_tsumugi.engine import decide
from celery_tsumugi.engine.canvas import values
from celery_tsumugi.engine.children import parents, staging
from celery_tsumugi.engine.limits import groups, lanes
from celery_tsumugi.engine.runs import retention
from celery_tsumugi.model import failure, transaction
from celery_tsumugi.scheduler import commits, durations, session, timers
from celery_tsumugi.store import memory
from celery_tsumugi.worker import executor, keeper, pool, pool_monitor, renewer

# So that small runs take the paths of huge ones.
_SMALL = [
    (parents, "MIN_WINDOW", [2, 4]),
    (lanes, "_PAGE", [1, 2]),
    (groups, "_PAGE", [1]),
    (decide, "_RECONCILES_PER_COMMIT", [2, 5, 12]),
    (retention, "_SETS_PER_COMMIT", [2]),
    (retention, "_CHILD_RUNS_PER_COMMIT", [2]),
    (session, "_FOLLOW_UPS_HERE", [1, 3]),
    (commits, "_CELLS_KEPT", [8]),
    (commits, "_READS_PER_CALL", [3]),
    (timers, "_BATCH", [3]),
    (memory, "CLEAR_LIMIT", [25]),
    (planning, "_TASK_IDS_PER_PIECE", [2, 5]),
    (planning, "_SMALL", [500]),
    (staging, "MAX_BYTES", [1500]),
    (values, "_SENT_ALONG", [0]),
    # Every task then counts as short, so slow bodies have others waiting for them.
    (durations, "_LONGEST", [0.001]),
]
_PAGED = [
    module
    for name, module in list(sys.modules.items())
    if name.startswith("celery_tsumugi.") and getattr(module, "PAGE", None) == transaction.PAGE
]


class _InTurn:
    """Stands in for the threads of ``step.parallel``."""

    def __init__(self, *_):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def submit(self, function, *args):
        future = Future()
        try:
            future.set_result(function(*args))
        except GreenletExit:
            raise
        except BaseException as error:
            future.set_exception(error)
        return future


class _Errors(logging.Handler):
    """An error that the product logs and survives is still a bug."""

    def __init__(self, world):
        super().__init__(logging.ERROR)
        self.world = world

    def emit(self, record):
        trace = "".join(traceback.format_exception(*record.exc_info)) if record.exc_info else ""
        self.world.fail(f"{record.getMessage()}\n{trace}")


@contextmanager
def stubbed(world):
    with pytest.MonkeyPatch.context() as patch:
        for module in attempt, executor, keeper, pool, pool_monitor, renewer:
            patch.setattr(module, "time", SimpleNamespace(monotonic=world.clock), raising=False)
        patch.setattr(executor, "os", SimpleNamespace(getpid=lambda: getcurrent().pid))
        patch.setattr(execution, "within_timeout", lambda attempt, function: function())
        patch.setattr(uuid, "__defaults__", (world.nonce,))
        patch.setattr(planning, "secrets", SimpleNamespace(token_hex=lambda _: world.nonce()))
        patch.setattr(step, "Threads", _InTurn)
        # Tracebacks are slow to make, and would tie a seed's history to this checkout.
        patch.setattr(failure, "format_exception", lambda *_: [])
        for name in "celery_tsumugi", "celery":
            patch.setattr(logging.getLogger(name), "handlers", [_Errors(world)])
            patch.setattr(logging.getLogger(name), "propagate", False)
        patch.setattr(executor, "before_slow_callbacks", set())
        if world.random.random() < 0.7:
            page = world.random.randint(2, 3)
            for module in _PAGED:
                patch.setattr(module, "PAGE", page)
            for module, name, sizes in _SMALL:
                if world.random.random() < 0.6:
                    patch.setattr(module, name, world.random.choice(sizes))
        yield
