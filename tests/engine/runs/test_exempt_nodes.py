"""The nodes that outlast an abort still cannot keep a run alive for ever."""

import pytest

from celery_tsumugi import context


@pytest.mark.parametrize("way", ["subflow", "fan-out", "two levels"])
def test_a_cancel_after_the_deadline_reaches_a_subflows_handler(rig, way):
    @rig.flow(deadline=10)
    def inner(f):
        f.wait_for_event("never")
        f.on_failure("alert", rig.echo, delay=1000)

    @rig.flow(deadline=15)
    def middle(f):
        f.subflow("below", inner)

    @rig.flow(deadline=20)
    def outer(f):
        if way == "fan-out":
            f.fan_out("below", inner, over=[1])
        else:
            f.subflow("below", inner if way == "subflow" else middle)

    run = outer.start()
    rig.pass_time(30)
    assert run.status().state == "RUNNING"
    run.cancel()
    rig.pass_time(1)
    assert run.status().state == "CANCELLED"


@pytest.mark.parametrize("growth", ["replace", "replace midway", "spawn"])
@pytest.mark.parametrize("trigger", ["on_failure", "finally"])
def test_a_canvas_that_keeps_growing_stops_at_the_limit(rig, growth, trigger):
    rig.configure(max_nodes=10)
    calls = []

    @rig.task(bind=True)
    def again(self):
        calls.append(1)
        if len(calls) > 20:
            return
        if growth == "spawn":
            context().spawn("next", again.si())
        else:
            self.replace(again.si() if growth == "replace" else again.si() | rig.echo.si())

    @rig.flow
    def job(f):
        first = f.node("first", rig.boom)
        if trigger == "finally":
            f.node("last", again.si(), after=[first], trigger="finally")
        else:
            f.on_failure("last", again.si())

    run = job.start()
    rig.pass_time(1)
    assert len(calls) < 10
    assert run.status().state == run.node("last").state == "FAILED"
    assert "tsumugi_max_nodes" in run.node("last").error
