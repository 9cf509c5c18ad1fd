"""Statuses say what happened: durations, attempts, waits and failures further down."""

from celery_tsumugi import Awaited, context
from celery_tsumugi.model import keys
from celery_tsumugi.plain import seconds_taken, tone_of


def test_durations_leave_out_the_wait_for_a_resume_and_attempts_name_theirs(rig):
    @rig.flow
    def flow(f):
        f.node("only", rig.echo)

    run = flow.start()

    def attempt(end):
        claimed = rig.claim()
        rig.clock.now += 2
        end(claimed)
        rig.clock.now += 3600
        node = run.node("only")
        seconds = seconds_taken(run.status()), seconds_taken(node)
        return seconds, [(a.resume, a.stands) for a in node.history]

    assert attempt(lambda c: c.fail()) == ((2, 2), [(0, True)])
    run.resume()
    assert attempt(lambda c: c.succeed()) == ((4, 4), [(0, False), (1, True)])
    run.resume("only")
    assert not any(a.stands for a in run.node("only").history)
    assert attempt(lambda c: c.succeed()) == ((6, 2), [(0, False), (1, False), (2, True)])


def test_a_run_says_what_it_waits_for(rig):
    @rig.workflow
    def asker(i, step):
        return step.wait_for_event("an answer") if i else step.receive("line", "chat")

    @rig.flow
    def flow(f):
        first = f.wait_for_event("approval")
        each = f.fan_out("each", asker, over=[0, 1], after=[first])
        f.wait_for_event("receipt", after=[each])

    run = flow.start()
    assert run.awaited() == Awaited(["approval"], [], ["receipt"])
    assert rig.tsumugi.runs(detail="none")[0].waiting_for == "the event 'approval'"
    run.send("approval")
    rig.advance()
    assert (run.status().waiting_for, run.status().is_waiting) == ("a worker", False)
    rig.drain()
    assert run.awaited() == Awaited(["an answer"], ["chat"], ["receipt"])
    assert run.status().is_waiting


def test_a_subflows_failed_children_show_above_it_until_it_is_redone(rig):
    @rig.task
    def flaky(item):
        if rig.calls == []:
            raise ValueError

    @rig.flow
    def inner(f):
        f.fan_out("each", flaky, over=[1, 2], max_failures=None)

    @rig.flow
    def middle(f):
        f.fan_out("subs", inner, over=[1, 2])

    @rig.flow
    def outer(f):
        f.subflow("sub", middle)

    run = outer.start()
    rig.drain()
    shown = run.status(), run.node("sub"), run.outline()[0]
    assert [tone_of(each) for each in shown] == ["partial"] * 3
    assert (shown[0].failed_children, shown[1].failed_children) == (4, 4)
    rig.calls.append("mended")
    run.resume("sub")
    rig.drain()
    assert tone_of(run.status()) == tone_of(run.node("sub")) == "completed"


def test_a_restart_forgets_the_cancelled_children(memory_rig):
    rig = memory_rig

    @rig.flow
    def inner(f):
        f.fan_out("each", rig.boom, over=[1, 2, 3], max_failures=None)

    @rig.workflow
    def loop(again, step):
        step.do("sub", inner)
        if again:
            step.wait_for_event("go")
            step.restart(False)
        return context().run_id

    run = loop.start(True)
    rig.drain()
    rig.store.inner.put(keys.run(run.id, "cancelled children"), "2")
    run.send("go")
    rig.drain()
    assert (run.status().failed_children, run.status().cancelled_children) == (3, 0)
