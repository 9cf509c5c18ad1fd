"""Celery's result backend, in a dict and with faults. Like Redis's, it keeps a SUCCESS for good."""

from typing import NamedTuple

from celery.backends.base import BaseBackend

from celery_tsumugi.body.attempt import current_attempt


class Entry(NamedTuple):
    status: str
    result: object
    # When the write was asked for and when it landed, and the token of the attempt that made it.
    asked_at: float
    at: float
    token: str | None


class Results:
    def __init__(self, world):
        self.world = world
        self.entries = {}
        self.down_until = 0.0

    def reach(self):
        self.world.hazard()
        if self.world.now < self.down_until or self.world.strikes("backend_error"):
            raise ConnectionError("the result backend is away")


class FaultyBackend(BaseBackend):
    # Apps outlive seeds, so each seed puts its own here.
    results = None

    def _store_result(self, task_id, result, state, *args, **kwargs):
        results, attempt = self.results, current_attempt.get()
        asked_at = results.world.now
        results.reach()
        if self._get_task_meta_for(task_id)["status"] != "SUCCESS":
            times = asked_at, results.world.now
            results.entries[task_id] = Entry(state, result, *times, attempt and attempt.token)

    def _get_task_meta_for(self, task_id):
        entry = self.results.entries.get(task_id)
        return {"status": entry.status if entry else "PENDING", "result": None}

    def _forget(self, task_id):
        self.results.reach()
        now = self.results.world.now
        self.results.entries[task_id] = Entry("PENDING", None, now, now, None)
