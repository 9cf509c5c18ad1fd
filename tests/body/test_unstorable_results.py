"""The effect has happened, so a result that cannot be stored is no reason to try again."""

import pytest

from celery_tsumugi import Args, Backoff, InvalidInputError, context

RETRIED = {"max_attempts": 3, "backoff": Backoff.fixed(1)}


@pytest.fixture(params=[(object(), "UnstorableValueError"), ("x" * 2000, "ValueTooLargeError")])
def bad(request):
    return request.param


@pytest.fixture
def rig(memory_rig):
    memory_rig.configure(max_value_size=1000)
    return memory_rig


def effect(rig, value):
    rig.calls.append("effect")
    return value


@pytest.mark.parametrize("where", ["task", "workflow", "step", "parallel", "child", "autoretry"])
def test_it_fails_once(rig, bad, where):
    value, error = bad

    @rig.performer(**RETRIED)
    def task():
        return effect(rig, value)

    @rig.task(autoretry_for=(Exception,), default_retry_delay=1)
    def autoretry():
        context().step.do("charge", effect, rig, value)

    @rig.workflow(**RETRIED)
    def workflow(_, step):
        if where == "step":
            step.do("charge", effect, rig, value)
        if where == "parallel":
            step.parallel({"charge": lambda: effect(rig, value)})
        return step.do("charge", task) if where == "child" else effect(rig, value)

    run = rig.tsumugi.start({"task": task, "autoretry": autoretry}.get(where, workflow))
    rig.pass_time(60)
    assert (run.status().state, run.node("main").attempts, rig.calls) == ("FAILED", 1, ["effect"])
    assert error in run.status().error


def test_the_workflow_cannot_catch_it_and_only_a_resume_repeats_the_step(rig):
    values = [object(), "receipt"]

    @rig.workflow(**RETRIED)
    def pay(_, step):
        try:
            return step.do("charge", lambda: effect(rig, values.pop(0)))
        except InvalidInputError as error:
            raise RuntimeError("cannot charge") from error

    run = pay.start()
    rig.pass_time(60)
    assert (run.status().state, run.node("main").attempts, rig.calls) == ("FAILED", 1, ["effect"])
    run.resume()
    rig.drain()
    assert run.wait(0) == "receipt"


def test_the_same_error_from_the_body_itself_is_retried(rig):
    @rig.performer(**RETRIED)
    def task():
        rig.tsumugi.start(rig.echo, Args(effect(rig, object())))

    rig.start(task)
    rig.pass_time(60)
    assert rig.calls == ["effect"] * 3


@pytest.mark.parametrize("by", ["task", "app"])
def test_a_task_that_ignores_its_result_completes(rig, bad, by):
    rig.app.conf.task_ignore_result = by == "app"

    @rig.task(**{"ignore_result": True} if by == "task" else {})
    def task(storable):
        return effect(rig, 7 if storable else bad[0])

    runs = rig.start(task, False, **RETRIED), rig.start(task, True)
    rig.pass_time(60)
    assert ([run.wait(0) for run in runs], rig.calls) == ([None, 7], ["effect"] * 2)


def test_a_workflow_always_promises_its_result(rig):
    rig.app.conf.task_ignore_result = True
    run = rig.workflow(name="w")(lambda _, step: object()).start()
    rig.drain()
    assert run.status().error.startswith("UnstorableValueError")
