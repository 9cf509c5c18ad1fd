"""The counts of carried nodes, in shared memory."""

import os
from collections import Counter

import pytest

from celery_tsumugi import compat
from celery_tsumugi.worker import totals


@pytest.fixture
def published(monkeypatch):
    monkeypatch.setattr(compat, "add_to_totals", (found := Counter()).update)
    return found


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_process_goes_on_in_the_rows_of_the_one_that_it_replaces(published, monkeypatch):
    monkeypatch.setattr(totals, "_ROWS", 4)
    shared = totals.Totals(1)
    for _ in range(4):
        if not (pid := os.fork()):
            try:
                shared.count("a", "a")
                shared.count("b", "bé")
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        shared.publish()
    assert published == {"a": 4, "bé": 4}


def test_long_names_are_cut_and_shadow_names_leave_room_for_tasks(published, monkeypatch):
    monkeypatch.setattr(totals, "_ROWS", 6)
    shared = totals.Totals(1)
    for name in "x" * 300, "x" * 301, "one", "two", "three", "one":
        shared.count("shadowed", name)
    for task in "a", "b", "too many":
        shared.count(task, task)
    shared.publish()
    assert published == {"x" * 248: 2, "one": 2, "shadowed": 2, "a": 1, "b": 1}
