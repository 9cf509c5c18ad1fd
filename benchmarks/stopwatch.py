"""Times the stages of a node's way through a pool process. None includes a stage inside it."""

import time
from collections import Counter

from celery import signals
from celery.backends.base import Backend

from celery_tsumugi.broker.publisher import CeleryPublisher
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.scheduler import commits
from celery_tsumugi.store.redis.store import RedisStore
from celery_tsumugi.worker import advance, executor, pool, tracing

STAGES = {
    "rules": [(commits, "decide"), (Draft, "seal")],
    "store calls": [(RedisStore, "transact")],
    "callbacks": [(pool.PoolSession, "_supervise")],
    "message": [(CeleryPublisher, "keep"), (CeleryPublisher, "send")],
    "tracer and body": [(tracing, "trace")],
    "result backend": [(Backend, "store_result")],
    "the rest": [(executor.Delivery, "run"), (advance, "advance")],
}

_seconds = Counter()
_open = []


def _timed(stage, function):
    def timed(*args, **kwargs):
        _open.append(stage)
        began = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            seconds = time.perf_counter() - began
            _seconds[_open.pop()] += seconds
            if _open:
                _seconds[_open[-1]] -= seconds

    return timed


def _patch(**_):
    for stage, places in STAGES.items():
        for owner, name in places:
            setattr(owner, name, _timed(stage, getattr(owner, name)))


def set_up(app):
    @app.task(name="reset-stopwatch", ignore_result=True)
    def reset():
        _seconds.clear()

    @app.task(name="read-stopwatch")
    def read():
        return dict(_seconds)

    if app.conf.get("has_stopwatch"):
        signals.worker_process_init.connect(_patch)
