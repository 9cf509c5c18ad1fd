"""An exception that refuses every assignment is still reported as itself."""

from dataclasses import dataclass

import pytest
from opentelemetry.sdk.trace import TracerProvider

from celery_tsumugi import telemetry
from celery_tsumugi.blocks import contextmanager
from celery_tsumugi.telemetry.spans import Tracing
from celery_tsumugi.testing import fake_context


@dataclass(frozen=True)
class Declined(Exception):
    code: int


def decline(*_):
    raise Declined(51)


@pytest.mark.parametrize("traced", [False, True], ids=["plain", "traced"])
@pytest.mark.parametrize("where", ["task", "timeout", "step", "callback"])
def test_it_is_the_nodes_error(memory_rig, monkeypatch, where, traced):
    rig = memory_rig
    if traced:
        tracing = Tracing(TracerProvider().get_tracer("test"))
        monkeypatch.setattr(telemetry, "tracing", lambda: tracing)
    targets = {
        "task": lambda: rig.task(decline),
        "timeout": lambda: rig.performer(decline, timeout=60),
        "step": lambda: rig.workflow(name="w")(lambda _, step: step.do("charge", decline)),
        "callback": lambda: rig.flow(name="f")(lambda f: f.node("main", rig.echo, input=decline)),
    }
    run = rig.tsumugi.start(targets[where]())
    rig.drain()
    assert "Declined: 51" in run.status().error


def test_it_leaves_a_fake_context():
    with pytest.raises(Declined), fake_context():
        decline()


@pytest.mark.parametrize("error", [StopIteration(), KeyboardInterrupt(), Declined(1)], ids=repr)
def test_a_block_lets_an_error_through_and_adds_no_frame(error):
    @contextmanager
    def block():
        yield

    with pytest.raises(type(error)) as caught, block():
        raise error
    assert caught.value is error
    assert error.__traceback__.tb_next is None


def test_a_block_may_swallow_an_error():
    @contextmanager
    def block():
        try:
            yield
        except Declined:
            return

    with block():
        decline()
