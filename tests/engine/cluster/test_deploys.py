"""Two versions of the code, side by side."""

from enum import StrEnum
from typing import Literal

import pytest

from celery_tsumugi import Args, FlowBuilder
from celery_tsumugi.model import keys
from tests.support.cluster import states


def define(rig, label, *node_ids):
    @rig.flow
    def flow(f):
        after = []
        for node_id in node_ids:
            after = [f.node(node_id, rig.echo, after=after, input=lambda i, d: Args(label))]

    return flow


def test_a_run_keeps_its_shape_and_uses_todays_callbacks(rig):
    run = define(rig, "old", "a", "b").start()
    new = rig.twin()
    define(new, "new", "a", "added", "b")
    new.drain()
    assert (states(run), new.calls) == ({"a": "COMPLETED", "b": "COMPLETED"}, ["old", "new"])


def test_a_node_that_no_live_worker_has_any_more_fails_when_it_is_reached(rig):
    run = define(rig, "old", "a", "removed").start()
    rig.worker_lease()
    new = rig.twin()
    define(new, "new", "a")
    new.pass_time(29)
    assert "a worker whose code has node 'removed'" in run.node("removed").waiting_for
    new.pass_time(100)
    assert states(run) == {"a": "COMPLETED", "removed": "FAILED"}
    assert "no live worker's code has node 'removed'" in run.status().error


def test_an_older_worker_hands_a_new_node_to_a_newer_one(rig):
    define(rig, "old", "a")
    new = rig.twin()
    run = define(new, "new", "a", "added").start()
    new.worker_lease()
    rig.drain()
    # The older one has had the scheduler's message too, so a keeper sends it again.
    rig.clock.now += 1
    rig.fire_timers()
    new.advance()
    assert (rig.queued, run.node("added").attempts) == (["added"], 0)


def test_an_older_worker_waits_for_code_that_is_yet_to_be_deployed(rig):
    define(rig, "old", "a")
    new = rig.twin()
    run = define(new, "new", "a", "added").start()
    rig.pass_time(600)
    assert states(run)["added"] == "PENDING"
    new.pass_time(30)
    assert run.status().state == "COMPLETED"


def test_workers_of_remote_tasks_alone_fail_nothing(memory_rig):
    run = define(memory_rig, "", "a", "b").start()
    memory_rig.worker_lease()
    remote = memory_rig.twin()
    remote.queues = ["remote"]
    remote.pass_time(7200)
    assert states(run) == {"a": "COMPLETED", "b": "PENDING"}


def test_a_task_that_the_queues_workers_lack_fails_its_node_in_the_end(memory_rig):
    @memory_rig.flow
    def flow(f):
        f.node("a", "misspelt.task")

    run = flow.start()
    memory_rig.take_message()
    memory_rig.pass_time(600, work=False)
    assert "no live worker's code has task 'misspelt.task'" in run.status().error


@pytest.mark.parametrize("deployed", [True, False], ids=["side-by-side", "producer-first"])
def test_an_older_worker_does_not_apply_its_callbacks_to_a_newer_run(rig, deployed):
    def define_chain(worker, *node_ids):
        @worker.flow
        def flow(f):
            node = f.node("first", worker.echo)
            for node_id in node_ids:
                node = f.node(
                    node_id, worker.echo, after=[node], input=lambda i, d, n=node: Args(d[n])
                )

        return flow

    define_chain(rig, "a", "b")
    rig.worker_lease()
    new = rig.twin()
    run = define_chain(new, "b", "a").start()
    if deployed:
        new.worker_lease()
    rig.pass_time(20)
    assert states(run)["b"] == "PENDING"
    new.pass_time(30)
    assert run.status().state == "COMPLETED"


def test_a_version_that_is_never_deployed_runs_on_todays_callbacks_in_the_end(memory_rig):
    define(memory_rig, "old", "a", "b")
    memory_rig.worker_lease()
    run = define(memory_rig.twin(), "new", "b", "a").start()
    memory_rig.pass_time(600)
    assert states(run)["a"] == "PENDING"
    memory_rig.pass_time(3600)
    assert (run.status().state, memory_rig.calls) == ("COMPLETED", ["new", "old"])


def test_an_inputs_type_is_part_of_the_version(rig):
    new = rig.twin()
    for worker, hint in (rig, int), (new, int | str):

        @worker.flow
        def flow(f: FlowBuilder[hint]):
            f.node("b", rig.echo, after=[f.node("a", rig.echo)])

        worker.worker_lease()
    run = flow.start("text")
    rig.drain()
    new.pass_time(1)
    assert run.status().state == "COMPLETED"


def define_plans(rig, plans):
    @rig.workflow
    def workflow(plan: plans, step):
        return plan

    @rig.flow
    def child(f: FlowBuilder[plans]):
        f.node("a", rig.echo)

    @rig.flow
    def parent(f):
        first = f.node("first", rig.echo)
        f.subflow("one", child, after=[first], input=lambda i, d: i)
        f.node("two", workflow, after=[first], input=lambda i, d: i)
        f.fan_out("many", child, after=[first], over=lambda i, d: [i], max_failures=0)

    rig.worker_lease()
    rig.clock.now += 1
    return workflow, child, parent


def take_turns(old, new):
    """The old worker is first at every message and timer."""
    for _ in range(3):
        old.pass_time(2, others=[new])
        new.pass_time(2, others=[old])


@pytest.mark.parametrize("target", [0, 2], ids=["workflow", "below-a-flow"])
def test_an_older_worker_leaves_an_input_that_it_refuses_to_a_newer_one(rig, target):
    new = rig.twin()
    define_plans(rig, Literal["free"])
    run = define_plans(new, Literal["free", "pro"])[target].start("pro")
    take_turns(rig, new)
    assert run.status().state == "COMPLETED"


def test_an_older_worker_leaves_a_schedule_that_it_cannot_fire_to_a_newer_one(rig):
    new = rig.twin()
    define_plans(rig, Literal["free"])
    child = define_plans(new, Literal["free", "pro"])[1]
    child.upsert_schedule("tick", cron="3 0 * * * *", input="pro")
    take_turns(rig, new)
    assert [run.state for run in new.tsumugi.runs()] == ["COMPLETED"]


@pytest.mark.parametrize("queues", [["celery"], ["other"]], ids=["refuses-too", "is-elsewhere"])
def test_an_input_that_no_worker_can_take_fails_the_workflow(rig, queues):
    new, producer = rig.twin(), rig.twin("producer")
    new.queues = queues
    define_plans(rig, Literal["free"])
    define_plans(new, Literal["free", "pro"])
    run = producer.tsumugi.define_workflow("workflow").start("gold")
    if queues == ["celery"]:
        take_turns(rig, new)
    else:
        rig.pass_time(5, others=[new])
    assert "the input of 'workflow'" in run.status().error


def define_payment(rig, *plans):
    @rig.workflow
    def payment(plan: StrEnum("Plan", plans), step):
        step.on_abort("refund", rig.calls.append, "refund")
        step.wait_for_event("go")
        step.do("charge", rig.boom)

    rig.worker_lease()
    rig.clock.now += 1
    return payment


@pytest.mark.parametrize("cancel", [False, True])
def test_an_older_workers_refusal_costs_no_attempt_and_no_clean_up(rig, cancel):
    new = rig.twin()
    define_payment(rig, "free")
    run = define_payment(new, "free", "pro").start("pro")
    new.drain()
    if cancel:
        run.cancel()
    else:
        run.send("go")
        # The workflow, and then its child.
        new.deliver(), new.deliver()
    take_turns(rig, new)
    assert (run.status().state, rig.calls + new.calls) == (
        ("CANCELLED", ["refund"]) if cancel else ("FAILED", ["boom"])
    )
    assert len(run.node("main").history) == 1 + cancel


def test_a_workflow_whose_annotation_does_not_resolve_keeps_no_worker_from_joining(memory_rig):
    @memory_rig.workflow
    def broken(i: "NotImported", step): ...  # noqa: F821

    memory_rig.worker_lease()
    assert len(memory_rig.tsumugi.workers()) == 1


def define_greeting(rig, is_new):
    def greet(name, title):
        rig.calls.append(f"{title} {name}")

    def old_greet(name):
        rig.calls.append(name)

    return rig.task(greet if is_new else old_greet, name="greet")


@pytest.mark.parametrize("deployed", [True, False], ids=["side-by-side", "producer-first"])
@pytest.mark.parametrize("given", [Args("Who", "Dr"), {"name": "Who", "title": "Dr"}])
def test_an_older_worker_hands_on_a_task_that_has_gained_an_argument(rig, deployed, given):
    new = rig.twin()
    define_greeting(rig, is_new=False)
    run = new.tsumugi.start(define_greeting(new, is_new=True), given)
    if deployed:
        new.worker_lease()
    rig.pass_time(20)
    assert "version of 'greet'" in run.node("main").waiting_for
    rig.clock.now += 15
    new.pass_time(1)
    assert (run.wait(0), rig.calls, new.calls) == (None, [], ["Dr Who"])
    assert run.node("main").attempts == 1


def test_a_newer_worker_leaves_an_older_call_to_an_older_one(memory_rig):
    old, new = memory_rig, memory_rig.twin()
    run = old.start(define_greeting(old, is_new=False), "Who")
    define_greeting(new, is_new=True)
    old.worker_lease()
    new.drain()
    old.pass_time(2)
    assert (run.wait(0), old.calls) == (None, ["Who"])


@pytest.mark.parametrize(("checked", "seconds"), [(False, 0), (True, 3700)])
def test_arguments_that_no_worker_takes_fail_the_node(memory_rig, checked, seconds):
    producer = memory_rig.twin()
    define_greeting(memory_rig, is_new=False)
    run = producer.start(
        define_greeting(producer, is_new=True) if checked else "greet", "Who", "Dr"
    )
    memory_rig.pass_time(seconds)
    assert "TypeError" in run.status().error


def test_what_a_worker_of_0_1_0_hands_over_goes_to_this_workers_pool_at_once(memory_rig):
    rig, old = memory_rig, memory_rig.twin()

    @rig.flow
    def flow(f):
        f.fan_out("each", rig.echo, over=lambda i, d: [1])

    rig.queues = ["celery", "own"]
    rig.worker_lease(), old.worker_lease()
    flow.start()
    ref, sent = rig.broker.refs.pop(), []
    rig.broker.advance = lambda refs, queue=None: sent.append((refs, queue))
    rig.commit(lambda draft: draft.data.insert(keys.inbox(rig.boot), ref.name, 0))
    rig.fire_timers()
    assert sent == [([ref], "own")]
