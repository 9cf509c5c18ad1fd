"""A `FanOut` that holds only the counts."""

import copy
import dataclasses
import pickle

import pytest
from pydantic import BaseModel

from celery_tsumugi import Args, FanOut, NotCollectedError
from celery_tsumugi.codec.restoring import rebuild
from celery_tsumugi.codec.values import Stored, encode
from celery_tsumugi.plain import plain

# As 0.1.0 stored them.
BARE = (
    '{"$":["object",["FanOut:e95215:0886",'
    '["total",2,"succeeded",2,"failed",0,"results",{},"errors",{}]]]}'
)
FULL = BARE.replace('"results",{}', '"results",{"0":1,"1":2}')


def finished(rig, items, then=None, **options):
    @rig.flow
    def mapping(f):
        each = f.fan_out("each", rig.echo, over=lambda i, d: i, **options)
        return then(f, each) if then else each

    run = mapping.start(items)
    rig.drain()
    return run


def assert_refuses(summary, words="collect=True"):
    assert isinstance(summary, FanOut)
    for name in "results", "errors":
        with pytest.raises(NotCollectedError, match=words):
            getattr(summary, name)


@pytest.mark.parametrize("items", [[], [1, 2]])
def test_it_refuses_to_pass_for_empty_and_all_else_works(memory_rig, items):
    run = finished(memory_rig, items)
    summary, total = run.wait(0), len(items)
    counts = {"total": total, "succeeded": total, "failed": 0, "cancelled": 0}
    assert repr(summary) == f"FanOut(total={total}, succeeded={total}, failed=0, cancelled=0)"
    assert plain(summary) == dataclasses.asdict(run.status())["result"] == counts
    assert summary != FanOut(9, 9, 0)
    copies = copy.copy, copy.deepcopy, dataclasses.replace, lambda s: pickle.loads(pickle.dumps(s))
    for same in summary, run.node("each").result, *(make(summary) for make in copies):
        assert FanOut(**counts) == same == summary
        assert_refuses(same)


def test_a_callback_that_reads_them_fails_its_node(memory_rig):
    def total(f, each):
        f.node("sum", memory_rig.echo, after=[each], input=lambda i, d: Args(d[each].results))

    error = finished(memory_rig, [1], total).status().error
    assert error.startswith("NotCollectedError") and "collect=True" in error


def test_a_status_that_left_them_out_says_so(memory_rig):
    run = finished(memory_rig, [1], collect=True)
    assert_refuses(run.status(detail="own").result, 'detail="all"')
    assert run.status().result.results == {"0": 1}


class Report(BaseModel):
    summary: FanOut[int]


@pytest.mark.parametrize("items", [[], [1, 2]])
def test_it_passes_through_a_task(memory_rig, items):
    @memory_rig.task
    def report(summary: FanOut[int]) -> Report:
        return Report(summary=summary)

    def then(f, each):
        return f.node("report", report, after=[each], input=lambda i, d: Args(d[each]))

    run = finished(memory_rig, items, then)
    assert_refuses(run.wait(0).summary)
    counts = {"total": len(items), "succeeded": len(items), "failed": 0, "cancelled": 0}
    assert run.node("report").payload == plain(run.wait(0)) == {"summary": counts}


def test_those_of_0_1_0():
    bare, full = (rebuild(Stored(text), FanOut[int], "it") for text in (BARE, FULL))
    assert_refuses(bare)
    assert full.results == {"0": 1, "1": 2}
    # All but the module's digest, which 0.1.0 needs only for classes of one name.
    assert encode(bare, 999, "it").startswith(BARE[: BARE.rindex(":", 0, 35)])
