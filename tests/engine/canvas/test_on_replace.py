"""A task's ``on_replace`` changes the replacement, or sends more beside it."""

from functools import wraps

import pytest
import wrapt
from celery import Task, chain, chord, group

from tests.engine.canvas.results import Results

REPLACEMENTS = {
    "task": (lambda part: part("new"), "new"),
    "chain": (lambda part: part("first") | part("new"), ["new", "first"]),
    "chord": (lambda part: chord([part("first")], part("new")), ["new", ["first"]]),
    "group": (lambda part: group(part("first"), part("new")), ["first", "new"]),
    "chain to a group": (
        lambda part: part("first") | group(part("x"), part("new")),
        [["x", "first"], ["new", "first"]],
    ),
    "chord to a group": (
        lambda part: chord([part("first")], group(part("x"), part("new"))),
        [["x", ["first"]], ["new", ["first"]]],
    ),
    "chain to such a chord": (
        lambda part: part("a") | chord([part("first")], group(part("x"), part("new"))),
        [["x", [["first", "a"]]], ["new", [["first", "a"]]]],
    ),
    "chord to such a chord": (
        lambda part: chord([part("a")], chord([part("first")], group(part("x"), part("new")))),
        [["x", [["first", ["a"]]]], ["new", [["first", ["a"]]]]],
    ),
    "chord to a chain to a group": (
        lambda part: chord([part("a")], part("first") | group(part("x"), part("new"))),
        [["x", ["first", ["a"]]], ["new", ["first", ["a"]]]],
    ),
}
CHANGES = {
    "append": lambda sig, audit: sig | audit,
    "append two": lambda sig, audit: sig | audit | audit.clone(kwargs={"name": "more"}),
    "before it in a group": lambda sig, audit: group(audit, sig),
    "after it in a group": lambda sig, audit: group(sig, audit),
}


@pytest.fixture
def rig(memory_rig):
    return memory_rig


def replacing(rig, make, change):
    class Audited(Task):
        def on_replace(self, sig):
            return super().on_replace(change(sig, rig.part("audit")))

    @rig.app.task(name="replaces", base=Audited, bind=True, shared=False)
    def replaces(self):
        return self.replace(make(rig.part))

    return replaces


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("form", REPLACEMENTS)
def test_the_next_step_gets_the_replacements_own_value(rig, form, change):
    make, value = REPLACEMENTS[form]
    run = rig.tsumugi.start(replacing(rig, make, CHANGES[change]).s() | rig.part("last"))
    rig.drain()
    assert run.wait(0) == run.async_result.result == ["last", value]
    assert run.async_result.parent.result == value
    assert rig.calls.count("audit") == 1


@pytest.mark.parametrize("change", [lambda sig, _: sig, CHANGES["append"]], ids=["none", "append"])
@pytest.mark.parametrize("form", REPLACEMENTS)
def test_the_replaced_tasks_link_gets_that_value_once(rig, form, change):
    make, value = REPLACEMENTS[form]
    r, task = Results(rig), replacing(rig, make, change).s()
    task.link(r.part("link"))
    run = rig.tsumugi.start(task | rig.part("last"))
    rig.drain()
    assert (run.wait(0), rig.calls.count("link")) == (["last", value], 1)
    assert r["link"]["result"] == ["link", value]


@pytest.mark.filterwarnings("ignore:task_allow_error_cb_on_chord_header")
@pytest.mark.parametrize("form", REPLACEMENTS)
def test_its_errback_is_called_if_the_replacement_fails(rig, form):
    task, rig.failing = replacing(rig, REPLACEMENTS[form][0], lambda sig, _: sig).s(), {"new"}
    task.link_error(rig.part("errback").set(immutable=True))
    run = rig.tsumugi.start(task | rig.part("last"))
    rig.drain()
    assert run.status().state == "FAILED"
    assert {"errback", "last"} & set(rig.calls) == {"errback"}


@pytest.mark.parametrize("style", ["plain", "wraps", "wrapt"])
def test_so_it_does_if_the_base_class_is_patched(rig, monkeypatch, style):
    original = Task.on_replace

    def patch(task, sig):
        return original(task, sig | rig.part("audit"))

    if style == "wraps":
        patch = wraps(original)(patch)
    proxy = wrapt.FunctionWrapper(original, lambda _, task, args, kwargs: patch(task, *args))
    monkeypatch.setattr(Task, "on_replace", proxy if style == "wrapt" else patch)

    @rig.app.task(name="replaces", bind=True, shared=False)
    def replaces(self):
        return self.replace(rig.part("new"))

    run = rig.tsumugi.start(replaces.s() | rig.part("last"))
    rig.drain()
    assert (run.wait(0), rig.calls.count("audit")) == (["last", "new"], 1)


def test_a_replacement_that_fails_fails_the_canvas(rig):
    r, rig.failing = Results(rig), {"new"}
    task = replacing(rig, REPLACEMENTS["task"][0], CHANGES["append"])
    run = rig.tsumugi.start(task.s() | r.part("last"))
    rig.drain()
    assert (run.status().state, r.states, rig.calls) == ("FAILED", {"last": "FAILURE"}, ["new"])


def test_a_flows_node_gets_that_value_too(rig):
    task = replacing(rig, REPLACEMENTS["task"][0], CHANGES["append"])

    @rig.flow
    def flow(f):
        return f.node("a", task)

    run = flow.start()
    rig.drain()
    assert (run.wait(0), rig.calls) == ("new", ["new", "audit"])


@pytest.mark.parametrize("change", [lambda sig, _: sig, CHANGES["append"]], ids=["none", "append"])
def test_a_signature_that_stands_twice_in_the_replacement_runs_twice_in_it(rig, change):
    task = replacing(rig, lambda part: (twice := part("new")) | twice, change)
    run = rig.tsumugi.start(task.s() | rig.part("last"))
    rig.drain()
    assert run.wait(0) == ["last", ["new", "new"]]


@pytest.mark.parametrize("change", [lambda sig, _: sig, CHANGES["append"]], ids=["none", "append"])
def test_also_around_a_group(rig, change):
    def make(part):
        # With a keyword, `chain` leaves the group as it is until it is applied.
        return chain(twice := part("t"), group(part("a"), part("b")), twice, app=rig.app)

    run = rig.tsumugi.start(replacing(rig, make, change).s() | rig.part("last"))
    rig.drain()
    assert run.wait(0) == ["last", ["t", [["a", "t"], ["b", "t"]]]]


def test_without_a_hook_no_step_is_taken_for_an_appended_one(rig):
    @rig.app.task(name="replaces", bind=True, shared=False)
    def replaces(self):
        member = rig.part("t").set(task_id=self.request.id) | rig.part("a")
        return self.replace(chord([member], rig.part("b")))

    run = rig.tsumugi.start(replaces.s() | rig.part("last"))
    rig.drain()
    assert run.wait(0) == ["last", ["b", [["a", "t"]]]]


@pytest.mark.parametrize(
    "change",
    [
        lambda sig, audit: group(sig, audit) | audit.clone(),
        lambda sig, audit: audit.clone() | group(sig, audit),
    ],
    ids=["before a step", "after a step"],
)
def test_a_replacement_in_a_group_within_a_chain_fails_its_task(rig, change):
    task = replacing(rig, REPLACEMENTS["task"][0], change)
    run = rig.tsumugi.start(task.s() | rig.part("last"))
    rig.drain()
    assert (run.status().state, rig.calls) == ("FAILED", [])
    assert "chain them to the replacement itself" in run.status().error
