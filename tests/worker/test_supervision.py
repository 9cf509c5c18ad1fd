"""Which request a control command finds, while two messages of one task are active."""

from itertools import permutations
from types import SimpleNamespace

import pytest

from celery_tsumugi.worker import supervision
from celery_tsumugi.worker.scratchpads import Hand


def request(time_start, seconds, *, is_carried):
    hand = Hand("dispatch", "node", "token", "task", "id", is_carried)
    return SimpleNamespace(
        id="carrier" if is_carried else "id",
        time_start=time_start,
        hand=lambda: (hand, seconds),
        app=SimpleNamespace(tasks={"task": None}),
    )


def found_among(monkeypatch, requests):
    monkeypatch.setattr(supervision, "_running", lambda: iter(requests))
    found = supervision.running_nodes()["id"]
    return getattr(found, "carrier", found)


@pytest.mark.parametrize("was_carried", [False, True])
@pytest.mark.parametrize("seconds", [0, 0.5], ids=["claiming", "in its body"])
def test_a_retry_comes_before_the_message_whose_attempt_is_over(monkeypatch, was_carried, seconds):
    over, retry = request(1, 0, is_carried=was_carried), request(2, seconds, is_carried=False)
    for order in permutations([over, retry]):
        assert found_among(monkeypatch, order) is retry


def test_also_if_an_older_message_carries_it(monkeypatch):
    over, retry = request(2, 0, is_carried=False), request(1, 0.5, is_carried=True)
    for order in permutations([over, retry]):
        assert found_among(monkeypatch, order) is retry
