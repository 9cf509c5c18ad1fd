"""What a failed child means for its fan-out."""

import pytest

from celery_tsumugi import Args


def declare(rig, broken, **options):
    @rig.task
    def invert(number):
        rig.calls.append(number)
        return 1 / (0 if number in broken else number)

    @rig.flow
    def convert(f):
        each = f.fan_out("each", invert, over=lambda i, d: i, **options)
        f.node("delete", rig.echo, after=[each], input=lambda i, d: Args("delete"))
        f.node("alert", rig.echo, after=[each], trigger="failure", input=lambda i, d: Args("alert"))

    return convert


def test_by_default_it_fails_the_run_and_a_resume_redoes_only_that_child(rig):
    broken = {5}
    run = declare(rig, broken).start([1, 5, 2])
    rig.drain()
    status = run.status()
    assert (status.state, status.error_node, status.failed_children) == ("FAILED", "each", 1)
    assert rig.calls == [1, 5, 2, "alert"]
    broken.clear()
    run.resume()
    rig.drain()
    assert run.status().state == "COMPLETED"
    assert rig.calls[4:] == [5, "delete"]


def test_none_tolerates_any_number(rig):
    run = declare(rig, {1, 2}, max_failures=None).start([1, 2])
    rig.drain()
    assert (run.status().state, rig.calls) == ("COMPLETED", [1, 2, "delete"])


@pytest.mark.parametrize(
    ("then", "now", "state"),
    [({"max_failures": None}, {}, "COMPLETED"), ({}, {"max_failures": None}, "FAILED")],
)
def test_a_run_keeps_the_rule_that_it_began_with(rig, then, now, state):
    run = declare(rig, {5}, **then).start([1, 5])
    deployed = rig.twin()
    declare(deployed, {5}, **now)
    deployed.drain()
    assert run.status().state == state
