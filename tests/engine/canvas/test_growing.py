"""A task makes its canvas longer through ``request.chain``, or wider through ``add_to_chord``."""

import pytest
from celery import chain, chord, group
from celery.exceptions import Ignore

from celery_tsumugi import Args
from celery_tsumugi.broker import interception
from celery_tsumugi.engine.children import staging
from tests.engine.canvas.results import Results


def editing(rig, edit):
    @rig.task(bind=True)
    def editor(self, *_):
        rig.calls.append("editor")
        edit(self.request)
        return "own"

    return editor


def test_appended_steps_run_next_and_the_task_keeps_its_own_result(rig):
    r = Results(rig)
    steps = [group(r.part("c"), r.part("d")) | r.part("e"), r.part("b")]
    editor = editing(rig, lambda request: request.chain.extend(steps))
    run = rig.tsumugi.start(editor.s() | r.part("f"))
    rig.drain()
    assert run.wait(0) == ["f", ["e", [[name, ["b", "own"]] for name in "cd"]]]
    assert run.async_result.parent.result == "own"
    assert set(r.states.values()) == {"SUCCESS"}


def test_a_resume_goes_on_from_an_appended_step_that_has_failed(rig):
    r, rig.failing = Results(rig), {"b"}
    editor = editing(rig, lambda request: request.chain.append(r.part("b")))
    run = rig.tsumugi.start(editor.s() | r.part("c"))
    rig.drain()
    assert (r.states, run.async_result.parent.result) == (dict.fromkeys("bc", "FAILURE"), "own")
    rig.failing.clear()
    run.resume()
    rig.drain()
    assert (run.wait(0), rig.calls) == (["c", ["b", "own"]], ["editor", "b", "b", "c"])


def test_a_task_that_keeps_appending_itself_nests_no_deeper(memory_rig):
    rig = memory_rig

    @rig.task(bind=True)
    def count(self, number):
        if number < 20:
            self.request.chain.append(count.s())
        return number + 1

    run = rig.tsumugi.start(count.s(0) | rig.echo.s())
    rig.drain()
    assert run.wait(0) == 21
    assert max(node.id.count(":") for node in run.nodes()) == 3


def test_a_new_chain_runs_in_place_of_the_later_steps(memory_rig):
    rig = memory_rig
    editor = editing(rig, lambda request: setattr(request, "chain", [rig.part("new")]))
    run = rig.tsumugi.start(editor.s() | rig.part("old"))
    rig.drain()
    assert (run.status().state, rig.calls) == ("COMPLETED", ["editor", "new"])


def test_in_a_flow_an_appended_step_gives_the_node_its_result(memory_rig):
    rig = memory_rig
    editor = editing(rig, lambda request: request.chain.append(rig.part("b")))

    @rig.flow
    def flow(f):
        return f.node("next", rig.echo, input=Args(f.node("first", editor).result))

    run = flow.start()
    rig.drain()
    assert run.wait(0) == ["b", "own"]


@pytest.mark.parametrize(
    ("edit", "calls"),
    [("appends", ["new", "old"]), ("empties", []), ("sets its own", ["new"])],
)
def test_what_a_task_has_made_of_its_chain_lasts_through_retries(memory_rig, edit, calls):
    rig = memory_rig

    @rig.task(bind=True)
    def editor(self):
        request = self.request
        if not request.retries:
            kept = request.chain if edit == "appends" else []
            request.chain = None if edit == "empties" else [*kept, rig.part("new")]
        if request.retries < 2:
            raise self.retry(countdown=0)

    run = rig.tsumugi.start(editor.s() | rig.part("old"))
    rig.pass_time(1)
    assert (run.status().state, rig.calls) == ("COMPLETED", calls)


@pytest.mark.parametrize("error", [None, Ignore, KeyError])
def test_a_nodes_progress_ends_in_its_own_result_whatever_its_appended_step_does(memory_rig, error):
    rig = memory_rig

    @rig.task
    def appended(_):
        if error:
            raise error

    @rig.task(bind=True)
    def reports(self):
        self.update_state(state="PROGRESS")
        self.request.chain.append(appended.s())
        return "own"

    @rig.flow
    def flow(f):
        f.node("next", rig.echo, after=[f.node("first", reports)])

    run = flow.start()
    rig.drain()
    assert rig.app.AsyncResult(run.node("first").task_id).result == "own"


EDITS = {
    "skips two": lambda rig, steps: (steps.pop(), steps.pop()),
    "adds a last step": lambda rig, steps: steps.insert(0, rig.part("new")),
    "changes an argument": lambda rig, steps: steps[-1]["kwargs"].update(name="new"),
    "appends no signature": lambda rig, steps: steps.append(rig.echo),
    "appends and is replaced": lambda rig, steps: (
        steps.append(rig.part("new")),
        rig.app.tasks["editor"].replace(rig.part("new")),
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_that_a_run_cannot_follow_fails_the_task(memory_rig, name):
    rig = memory_rig
    editor = editing(rig, lambda request: EDITS[name](rig, request.chain))
    run = rig.tsumugi.start(chain(editor.s(), *map(rig.part, "abc")))
    rig.drain()
    assert "self.request.chain" in run.status().error
    assert rig.calls == ["editor"]


def test_what_is_added_before_each_retry_is_sent_once_though_the_task_then_fails(rig, monkeypatch):
    monkeypatch.setattr(staging, "PAGE", 2)

    @rig.task(bind=True)
    def pager(self, page):
        for item in range(3):
            self.add_to_chord(rig.echo.s(f"{page}.{item}"))
        if page < 2:
            raise self.retry(args=[page + 1], countdown=0)
        if rig.failing:
            raise KeyError
        return "pager"

    rig.failing = {"pager"}
    run = rig.tsumugi.start(chord([pager.s(0)], rig.part("body")))
    rig.pass_time(1)
    assert (run.status().state, rig.calls) == ("FAILED", [])
    rig.failing.clear()
    run.resume()
    rig.drain()
    items = [f"{page}.{item}" for page in range(3) for item in range(3)]
    assert (run.wait(0), rig.calls) == (["body", ["pager", *items]], [*items, "body"])


def test_a_retry_keeps_a_list_that_is_too_large_to_store_and_its_changed_chain(memory_rig):
    rig = memory_rig
    rig.configure(max_value_size=2000)

    @rig.task(bind=True)
    def body(self, texts):
        if not self.request.retries:
            self.request.chain.append(rig.part("new"))
            raise self.retry(countdown=0)
        return sum(map(len, texts))

    run = rig.tsumugi.start(
        chord([rig.echo.s("x" * 900) for _ in range(3)], body.s()) | rig.part("old")
    )
    rig.pass_time(1)
    assert run.wait(0) == ["old", ["new", 2700]]


HANDOVERS = {
    "as an option": lambda rig, rest: rig.echo.apply_async((1,), chain=rest),
    "one step": lambda rig, rest: rig.app.signature(rest[-1]).delay(1),
    "as a run": lambda rig, rest: rig.tsumugi.start(chain(*map(rig.app.signature, rest))),
}


@pytest.mark.parametrize("how", HANDOVERS)
def test_a_task_that_hands_its_chain_over_fails_and_loses_no_step(memory_rig, how):
    rig = memory_rig
    interception.install()

    def hand_over(request):
        rest, request.chain = request.chain, None
        HANDOVERS[how](rig, rest)

    run = rig.tsumugi.start(editing(rig, hand_over).s() | rig.part("later"))
    rig.drain()
    assert run.status().state == "FAILED"
    assert "Call self.replace() instead" in run.status().error


def test_a_member_that_hands_its_chord_over_fails_too(memory_rig):
    rig = memory_rig
    interception.install()
    member = editing(rig, lambda request: rig.echo.apply_async((1,), chord=request.chord))
    run = rig.tsumugi.start(chord([member.s()], rig.part("body")))
    rig.drain()
    assert "Call self.replace() instead" in run.status().error
    assert rig.calls == ["editor"]
