"""The checks can fail: each of these bugs, once planted, is found."""

import re

import pytest

from celery_tsumugi.engine.canvas import endings, stale, summaries
from celery_tsumugi.engine.cluster import holders, messages
from celery_tsumugi.engine.data import Data
from celery_tsumugi.engine.limits import lanes
from celery_tsumugi.engine.nodes import assignments, declared, journal, redo, transitions
from celery_tsumugi.engine.runs import mail, retention
from celery_tsumugi.model import keys
from celery_tsumugi.model.transaction import Next
from tests.simulator import test_model
from tests.simulator.conversations import Conversation
from tests.simulator.scenario import Storm, simulate
from tests.simulator.world import Violation


def after(patch, owner, name, sabotage):
    original = getattr(owner, name)

    def planted(*args, **kwargs):
        value = original(*args, **kwargs)
        sabotage(value, *args)
        return value

    patch.setattr(owner, name, planted)


def no_token_check(patch):
    def held(draft, run_id, node_id, token):
        node = draft.records.locate(run_id, node_id)
        return node if node and node.state == "RUNNING" else None

    patch.setattr(holders, "held", held)


def no_timer_for_a_message(patch):
    after(patch, messages, "send", lambda _, draft, node, *batch: draft.timers.set(node.ref))


def no_check_of_a_cap(patch):
    patch.setattr(lanes, "_is_free", lambda draft, lane: True)
    patch.setattr(Data, "has_room", lambda draft, key, limit: True)


def last_in_first_out(patch):
    def jump(_, draft, ref, lane, priority):
        band = -int(draft.now * 100 % 100_000) * 2**32
        draft.data.insert(keys.lane(lane.name, "waiting"), ref.name, Next(band))

    after(patch, lanes, "park", jump)


def everything_may_be_repeated(patch):
    options_of = assignments.options_of
    patch.setattr(
        assignments,
        "options_of",
        lambda draft, node: options_of(draft, node)._replace(guarantee="at-least-once"),
    )


def steps_are_forgotten(patch):
    patch.setattr(journal, "steps_page", lambda draft, node, first, known=0: [])


def a_set_is_not_swept(patch):
    def disown(_, data, key, *rest):
        if key.startswith("owned:"):
            data.remove(key, rest[0])

    after(patch, Data, "insert", disown)


def errbacks_fire_twice(patch):
    fire = endings._fire_errbacks
    after(patch, endings, "_fire_errbacks", lambda _, *args: fire(*args))


def a_resume_forgets_nothing(patch):
    patch.setattr(stale, "note_failure", lambda draft, node: None)


def added_members_are_left_out(patch):
    patch.setattr(summaries, "add_member", lambda draft, node: None)


def a_failed_write_is_not_made_again(patch):
    patch.setattr(endings, "_TRIES", 1)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (no_token_check, "a stale result|a finished step|nothing accounts"),
        (no_timer_for_a_message, "runs hang"),
        (no_check_of_a_cap, "is exceeded"),
        (last_in_first_out, "a group was reordered"),
        (everything_may_be_repeated, "at-most-once"),
        (steps_are_forgotten, "a finished step"),
        (a_set_is_not_swept, "these leak"),
        (errbacks_fire_twice, "has fired 2 links and errbacks, not 1"),
        (a_resume_forgets_nothing, "a stale failure after a resume"),
        (added_members_are_left_out, "was given"),
        (a_failed_write_is_not_made_again, "the backend shows"),
    ],
)
def test_the_simulator_finds(monkeypatch, plant, symptom):
    plant(monkeypatch)
    find(symptom, Storm)


def the_first_topic_goes_first(patch):
    patch.setattr(mail, "min", lambda found: found[0], raising=False)


def a_restart_deletes_the_mail(patch):
    patch.setattr(retention, "OUTLASTS_RESTART", 0)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (the_first_topic_goes_first, "and not the oldest"),
        (a_restart_deletes_the_mail, "a restart has lost messages"),
    ],
)
def test_a_conversation_finds(monkeypatch, plant, symptom):
    plant(monkeypatch)
    find(symptom, Conversation)


def find(symptom, scenario):
    # A planted fault may show in another way first, as a forgotten sleep that never ends does.
    others = []
    for seed in range(500):
        try:
            simulate(seed, scenario=scenario)
        except Violation as violation:
            if re.search(symptom, str(violation)):
                return
            others.append(violation)
    pytest.fail(f"no seed showed {symptom!r}; the others: {others[:3]}")


def test_the_model_finds_a_wrong_trigger(monkeypatch):
    monkeypatch.setitem(declared._TRIGGERS, "none_failed", declared._TRIGGERS["success"])
    with pytest.raises(AssertionError, match=r"resumes left|should have run"):
        for seed in range(500):
            test_model.check(seed)


def test_the_model_finds_a_resume_that_redoes_too_much(monkeypatch):
    after(
        monkeypatch,
        transitions,
        "reopen",
        lambda _, d, node: redo.start_over(d, node, new_keys=False),
    )
    with pytest.raises(AssertionError, match="resumes left"):
        for seed in range(500):
            test_model.check(seed)
