"""Ten times the work costs about ten times as much, as the store's server counts it."""

from functools import partial

import pytest

from celery_tsumugi import Args, NonRecoverableError, context
from celery_tsumugi.model import node_ids
from tests.support.costs import LINEAR, growth, on_redis


def spawn_chain(rig, length, bottom="COMPLETED"):
    @rig.task
    def dig(left):
        if left:
            context().spawn("next-level", dig, Args(left - 1))
        elif bottom == "FAILED":
            raise NonRecoverableError("the bottom")

    run = rig.start(dig, length - 1)
    rig.drain()
    assert run.status().counts == {bottom: length}


@pytest.mark.parametrize("bottom", ["COMPLETED", "FAILED"])
@pytest.mark.parametrize(
    ("length", "deep"), [(20, 10), pytest.param(200, node_ids.DEEP, marks=pytest.mark.slow)]
)
def test_a_chain_of_spawns(redis_server, monkeypatch, length, deep, bottom):
    monkeypatch.setattr(node_ids, "DEEP", deep)
    grown = growth(partial(on_redis, redis_server), partial(spawn_chain, bottom=bottom), length)
    assert max(grown) < LINEAR
