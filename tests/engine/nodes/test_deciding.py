"""When a node runs, and what its callbacks see."""

import sys

import pytest

from celery_tsumugi import Args, RunFailedError
from tests.support.cluster import states

C, F, S = "COMPLETED", "FAILED", "SKIPPED"


def upstream(rig, f, name, how):
    if how == "tainted":
        return f.node(name, rig.echo, after=[f.node(f"{name}-cause", rig.boom)])
    return f.node(
        name, rig.boom if how == "failed" else rig.echo, when=lambda i, d: how != "skipped"
    )


@pytest.mark.parametrize(
    ("first", "second", "running"),
    [
        ("done", "done", {"success", "none_failed"}),
        ("done", "skipped", {"none_failed"}),
        ("skipped", "skipped", set()),
        ("done", "failed", {"failure"}),
        ("done", "tainted", set()),
        ("failed", "skipped", {"failure"}),
    ],
)
def test_triggers(rig, first, second, running):
    triggers = ["success", "failure", "none_failed", "always", "finally"]

    @rig.flow
    def flow(f):
        after = [upstream(rig, f, "a", first), upstream(rig, f, "b", second)]
        for trigger in triggers:
            f.node(trigger, rig.echo, after=after, trigger=trigger)

    run = flow.start()
    rig.drain()
    ran = running | {"always", "finally"}
    assert {t: states(run)[t] for t in triggers} == {t: C if t in ran else S for t in triggers}
    assert run.status().state == (F if {"failed", "tainted"} & {first, second} else C)


def test_a_node_waits_for_all_of_after_and_for_their_descendants(rig):
    @rig.flow
    def flow(f):
        f.node(
            "join", rig.echo, after=[f.node("a", rig.echo), f.node("b", rig.echo)], trigger="always"
        )

    flow.start()
    rig.claim("a").fail()
    rig.claim("b").succeed(spawn=[("kid", rig.echo, None)])
    assert rig.queued == ["b:kid"]
    rig.claim().succeed()
    assert rig.queued == ["join"]


def test_a_skip_says_why_and_gives_the_run_no_result(rig):
    @rig.flow
    def flow(f):
        first = f.node("first", rig.echo, when=lambda i, d: i > 0)
        return f.node("second", rig.echo, after=[first])

    run = flow.start(0)
    assert run.wait(0) is None
    assert "`when`" in run.node("first").error
    assert run.node("second").error == "'first' was skipped"


def test_d_tells_results_states_and_errors(rig):
    @rig.flow
    def flow(f):
        good, bad = f.node("good", rig.echo, input=lambda i, d: Args(i)), f.node("bad", rig.boom)
        f.node(
            "look",
            rig.echo,
            after=[good, bad],
            trigger="always",
            input=lambda i, d: Args(
                [d[good], d.get(bad), d.state(bad), d.error(bad), d.error(good)]
            ),
        )
        f.node("index", rig.echo, after=[bad], trigger="failure", input=lambda i, d: Args(d[bad]))
        f.node("stranger", rig.echo, after=[good], input=lambda i, d: Args(d.get(bad)))

    run = flow.start(5)
    rig.drain()
    value, nothing, state, error, no_error = run.node("look").result
    assert (value, nothing, state, no_error) == (5, None, F, None)
    assert error.startswith("RuntimeError: boom")
    assert "it is FAILED; use d.get" in run.node("index").error
    assert "not in its `after`" in run.node("stranger").error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"when": lambda i, d: 1 / 0}, "ZeroDivisionError"),
        ({"input": lambda i, d: 1 / 0}, "ZeroDivisionError"),
        ({"queue": lambda i, d: 1 / 0}, "ZeroDivisionError"),
        ({"timeout": lambda i, d: -1}, "timeout must be positive"),
        ({"input": lambda i, d: Args(wrong=1)}, "unexpected keyword argument 'wrong'"),
        ({"input": lambda i, d: [1]}, "must be Args(...) or a dict"),
        ({"input": lambda i, d: Args(object())}, "of type object"),
        ({"input": lambda i, d: Args("x" * 2000)}, "tsumugi_max_value_size"),
    ],
)
def test_a_bad_callback_fails_its_node_at_once_and_spares_the_others(memory_rig, options, message):
    rig = memory_rig
    rig.configure(max_value_size=1000)

    @rig.flow
    def flow(f):
        f.node("bad", rig.echo, max_attempts=5, **options)
        f.node("other", rig.echo)

    run = flow.start()
    rig.drain()
    node = run.node("bad")
    assert (states(run), node.attempts) == ({"bad": F, "other": C}, 0)
    assert message in node.error
    assert "Traceback" in node.error


def test_wait_raises_the_first_failure(rig):
    @rig.flow
    def flow(f):
        f.node("a", rig.echo)
        f.node("b", rig.echo)

    run = flow.start()
    rig.claim("b").fail("first")
    rig.clock.now += 1
    rig.claim("a").fail("second")
    with pytest.raises(RunFailedError) as failed:
        run.wait(0)
    assert (failed.value.node, failed.value.type, failed.value.message) == (
        "b",
        "RuntimeError",
        "first",
    )


def test_a_long_cascade_of_skips_goes_in_pieces(rig):
    @rig.flow
    def flow(f):
        node = f.node(0, rig.boom)
        for number in range(1, 1200):
            node = f.node(number, rig.echo, after=[node])

    run = flow.start()
    rig.drain()
    assert run.status().counts == {F: 1, S: 1199}
    assert max(len(call.cells) for call in rig.store.calls) < 500


def test_a_callback_that_exits_fails_its_own_node(memory_rig):
    memory_rig.runtime.has_workers = True

    @memory_rig.flow
    def flow(f):
        first = f.node("first", memory_rig.echo)
        f.node("second", memory_rig.echo, after=[first], input=lambda i, d: sys.exit(1))

    run = flow.start()
    memory_rig.drain()
    assert states(run) == {"first": C, "second": F}
