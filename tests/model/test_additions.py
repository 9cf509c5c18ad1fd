"""What a worker does with things that a later release has stored."""

import json
import logging

import pytest

from celery_tsumugi import StoreFormatError
from celery_tsumugi.model import keys
from celery_tsumugi.model.transaction import Cell, Member, Transaction


def text_of(rig, cell):
    return rig.store.transact(Transaction(reads=[cell])).values[0]


def amend(rig, cell, change):
    data = json.loads(text_of(rig, cell))
    change(data)
    rig.store.transact(Transaction(cells={cell: json.dumps(data)}))
    rig.runtime.scheduler.shapes.clear()
    return json.dumps(data)


ADDITIONS = {
    "format": ("run", lambda data: data.update(v=3)),
    "field of a run": ("run", lambda data: data.update(new=1)),
    "field of a node": ("node", lambda data: data.update(new=1)),
    "state": ("node", lambda data: data.update(s="NEW")),
    "option": ("node", lambda data: data.update(o={"new": 1})),
    "kind of node": ("shape", lambda data: data["nodes"][0].update(kind="new")),
    "trigger": ("shape", lambda data: data["nodes"][0].update(trigger="new")),
    "field of a shape": ("shape", lambda data: data["nodes"][0].update(new=1)),
}


@pytest.mark.parametrize("addition", ADDITIONS)
def test_a_run_with_an_unknown_addition_is_left_as_it_is(memory_rig, caplog, addition):
    rig, (where, change) = memory_rig, ADDITIONS[addition]
    rig.keeper_errors = []
    run, other = rig.start(rig.echo, "newer"), rig.start(rig.echo, "other")
    version = json.loads(text_of(rig, keys.run(run.id)))["sh"]
    cells = {
        "run": keys.run(run.id),
        "node": keys.node(run.id, "main"),
        "shape": keys.shape(version),
    }
    if where == "shape":
        rig.deliver(run=other)
    text = amend(rig, cells[where], change)
    rig.drain()
    assert (rig.calls, text_of(rig, cells[where])) == (["other"], text)
    assert f"node|main|{run.id}" in rig.timers
    assert [(r.levelno, "newer" in r.getMessage()) for r in caplog.records] == [
        (logging.WARNING, True)
    ]


def test_an_unknown_kind_of_timer_stays(memory_rig):
    memory_rig.keeper_errors = []
    memory_rig.store.transact(Transaction(members={Member(keys.TIMERS, "new||thing"): 0}))
    memory_rig.fire_timers()
    assert "new||thing" in memory_rig.timers
    assert [type(error) for _, error in memory_rig.keeper_errors] == [StoreFormatError]


def test_an_unknown_cell_is_kept_until_its_run_is_deleted(memory_rig):
    run = memory_rig.start(memory_rig.echo)
    cell = Cell(keys.nodes(run.id), "new|main")
    memory_rig.store.transact(Transaction(cells={cell: "kept"}))
    memory_rig.drain()
    assert (run.status().state, text_of(memory_rig, cell)) == ("COMPLETED", "kept")
    memory_rig.pass_time(86401)
    assert text_of(memory_rig, cell) is None


def test_a_newer_worker_counts_as_live(memory_rig):
    newer = memory_rig.twin("newer")
    newer.worker_lease()
    amend(memory_rig, keys.worker("newer"), lambda data: data.update(v=2, new=1))
    amend(memory_rig, keys.worker("newer", "advert"), lambda data: data.append("new"))
    assert [worker.hostname for worker in memory_rig.tsumugi.workers()] == ["newer"]
