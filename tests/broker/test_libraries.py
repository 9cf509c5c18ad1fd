"""Each node has its caller's context, by django-structlog, Sentry, OpenTelemetry and a handler."""

from collections import Counter

import pytest

from tests.support.cluster import reaches, settle, unique

CANVAS = {"first": 1, "member": 1, "retry": 2, "body": 1, "replacement": 1}
PLACES = {
    "everything": {
        **dict.fromkeys(("first", "second", "inline", "delayed", "step", "child"), 1),
        "attempt": 2,
        "batch": 2,
    },
    "canvas": CANVAS,
    "setting": CANVAS,
}


@pytest.fixture(scope="module")
def c(new_shared_cluster):
    cluster = new_shared_cluster("contexts")
    cluster.worker()
    return cluster


class Started:
    def __init__(self, c, user, what, **options):
        self.c, self.mark = c, unique()
        run_id, self.context = c.start.delay(user, what, self.mark, **options).get(60)
        self.run = c.tsumugi.run(run_id)
        assert (self.context["structlog"], self.context["tenant"]) == (user, user)

    def act(self, user, *action):
        self.c.act.delay(user, self.run.id, *action).get(60)

    def check(self, places):
        seen = self.c.kit.effects(self.mark)
        assert Counter(place for place, *_ in seen) == places
        assert [(place, whose) for place, whose, _ in seen if whose != self.context] == []


@pytest.mark.parametrize("what", PLACES)
def test_every_node_has_its_callers_context(c, what):
    runs = [Started(c, user, what) for user in ("ann", None, "bob")]
    for each in runs:
        each.run.wait(60)
        each.check(PLACES[what])
    assert len({each.context["sentry"] for each in runs}) == 3
    assert len({each.context["opentelemetry"] for each in runs}) == 3


def test_a_delayed_run_has_it_though_its_caller_sent_nothing(c):
    started = Started(c, "ann", "canvas", delay=0.05)
    started.run.wait(60)
    started.check(CANVAS)
    serials = [serial for *_, serial in c.kit.effects(started.mark) if serial]
    assert len(set(serials)) == len(serials) == 4


def test_a_run_that_waits_for_anothers_turn_keeps_its_own(c):
    runs = [Started(c, user, "turns") for user in ("ann", None, "bob", None)]
    c.kit.open("turns")
    for each in runs:
        each.run.wait(60)
        each.check({"first": 1, "second": 1})


@pytest.mark.parametrize("user", ["ann", None])
def test_whoever_sends_an_event_or_resumes_leaves_no_mark(c, user):
    started = Started(c, user, "tended")
    started.act("eve", "send", "go")
    assert settle(started.run).state == "FAILED"
    c.kit.open(f"mended-{started.mark}")
    started.act("eve", "resume")
    started.run.wait(60)
    started.check({"sent": 1, "override": 1, "resumed": 2})
    ((tenant, logged, given),) = c.kit.effects("override", started.mark)
    assert (tenant, logged, given) == (None, None, user)


@pytest.mark.parametrize("user", ["ann", None])
def test_whoever_cancels_leaves_no_mark(c, user):
    started = Started(c, user, "cancelled")
    reaches(started.run, "never", "WAITING")
    started.act("eve", "cancel")
    settle(started.run)
    started.check({"finalizer": 1})
