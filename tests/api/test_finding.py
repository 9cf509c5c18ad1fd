"""Tags, times, the other filters and the search."""

from datetime import UTC, datetime
from uuid import UUID

import pytest
from pydantic import SecretStr

from celery_tsumugi import Args, FlowBuilder, FlowDefinitionError, InvalidInputError
from celery_tsumugi.api import finding, searching, summary
from celery_tsumugi.definition import binding
from celery_tsumugi.engine.cluster import workers
from celery_tsumugi.engine.runs import lifecycle, tags
from celery_tsumugi.model import keys
from celery_tsumugi.model.options import NO_OPTIONS
from celery_tsumugi.model.outcomes import Lost
from celery_tsumugi.model.transaction import Member, Range, Transaction
from tests.support.rig import NEW_YEAR

DAY = 86400


def at(seconds):
    return datetime.fromtimestamp(NEW_YEAR + seconds, UTC)


def ids(rig, **filters):
    return [status.id for status in rig.tsumugi.runs(**filters)]


def pages(rig, **filters):
    found = [rig.tsumugi.page_of_runs(**filters)]
    while found[-1].next:
        found.append(rig.tsumugi.page_of_runs(before=found[-1].next, **filters))
    return found


def test_tags_come_from_the_start_the_definition_and_the_parent(rig):
    @rig.workflow(tags={"kind": "part"})
    def part(i, step):
        pass

    @rig.flow(tags=lambda i: {"order": i, "kind": "whole", "coupon": None, "shop": "us"})
    def whole(f: FlowBuilder[int]):
        f.subflow("sub", part)

    run = whole.start(1041, id="a", tags={"shop": "eu"})
    whole.start(7, id="b")
    canvas = rig.tsumugi.start(rig.echo.s(1) | rig.echo.s(), tags={"a.b": "= \0\ud800"})
    rig.drain()
    assert run.status().tags == {"order": "1041", "kind": "whole", "shop": "eu"}
    assert ids(rig, tags={"order": "1041"}) == ["part:a-sub", "whole:a"]
    assert ids(rig, tags={"order": 1041, "kind": "part"}) == ["part:a-sub"]
    assert ids(rig, tags={"kind": "whole"}, flow=whole, state="COMPLETED") == ["whole:b", "whole:a"]
    assert ids(rig, tags={"a.b": "= \0\ud800"}) == [canvas.id]
    assert ids(rig, tags={"shop": 1041}) == ids(rig, tags={"order": 7}, group="g") == []

    whole.upsert_schedule("tick", cron="@hourly", input=9)
    rig.pass_time(3601)
    assert ids(rig, tags={"order": 9}, flow="whole") == ["whole:tick-20260101T010000Z"]


@pytest.mark.parametrize(
    "bad",
    [
        ["a"],
        {"a b": 1},
        {"a": [1]},
        {"a": SecretStr("x")},
        {"a": "x" * 257},
        dict.fromkeys("abcdefghijk", 1),
    ],
)
def test_bad_tags_are_refused_before_anything_is_stored(memory_rig, bad):
    rig = memory_rig
    with pytest.raises(InvalidInputError, match="tag"):
        rig.start(rig.echo, tags=bad)
    with pytest.raises(InvalidInputError, match="tag"):
        rig.workflow(tags=lambda i: bad, name="computed")(lambda i, step: None).start()
    with pytest.raises(FlowDefinitionError, match="tag"):
        rig.workflow(tags=bad, name="fixed")(lambda i, step: None)
    assert ids(rig) == []


@pytest.mark.parametrize(
    "bad",
    [
        {"tags": {"a": None}},
        {"tags": {}},
        {"search": " "},
        {"since": "x"},
        {"tag": 1},
        {"waiting": 1},
    ],
)
def test_a_bad_filter_never_matches_everything(memory_rig, bad):
    with pytest.raises(InvalidInputError):
        memory_rig.tsumugi.select(**bad)


@pytest.mark.parametrize("by_old_worker", [False, True])
def test_the_indexes_of_tags_go_with_their_run(rig, opened, monkeypatch, by_old_worker):
    rig.start(rig.echo, id="x", tags={"order": 1})
    rig.drain()
    with monkeypatch.context() as patch:
        if by_old_worker:
            patch.setattr(tags, "forget", lambda draft, run_id: None)
        rig.pass_time(DAY + 1)
    assert (opened.keys() >= {"tag:order=1"}) is by_old_worker
    again = rig.start(rig.echo, id="x")
    assert (again.status().tags, ids(rig, tags={"order": 1}), ids(rig, search="1")) == ({}, [], [])
    rig.pass_time(2 * DAY)
    rig.commit(lambda draft: workers.remove(draft, rig.boot))
    assert opened.keys() <= {"served", "cluster"}


@pytest.fixture
def crowd(memory_rig):
    """Run ``n`` is created at second ``n``. One of them is stored late."""
    rig = memory_rig
    for number in range(3000):
        rig.clock.now = NEW_YEAR + (1499.5 if number == 1560 else number)
        rig.runtime.scheduler.transact(Transaction())
        rig.start(rig.echo, id=f"n{number}-", delay=DAY, tags={"key": f"k{number}"})
    return rig


def reads_of(rig, **filters):
    rig.store.calls.clear()
    rig.tsumugi.page_of_runs(**filters)
    reads = [read for call in rig.store.calls for read in call.reads]
    return sum(read.limit if isinstance(read, Range) else 1 for read in reads)


def test_among_many_runs_each_is_found_with_bounded_reads(crowd, monkeypatch):
    rig = crowd
    assert ids(rig, since=at(1498), until=at(1501)) == [
        f"echo:n{n}-" for n in (1560, 1500, 1499, 1498)
    ]
    assert ids(rig, since=at(2999)) == ["echo:n2999-"]
    assert ids(rig, until=at(0)) == ids(rig, since=at(3000)) == []
    paged = pages(rig, since=at(10), until=at(130), flow="echo", detail="none")
    assert [len(page.runs) for page in paged] == [50, 50, 20]

    task_id = rig.tsumugi.run("echo:n5-").node("main").task_id
    assert UUID(task_id).version == 4
    monkeypatch.setattr(finding, "RECORDS_PER_PAGE", 100)
    for text in "k5", "n5-", "echo:n5-", task_id, task_id.upper():
        assert [s.id for s in rig.tsumugi.page_of_runs(search=text).runs] == ["echo:n5-"]
        assert ids(rig, search=text, state="FAILED") == []
    assert reads_of(rig, tags={"key": "k5"}, state="SCHEDULED") < 100
    assert reads_of(rig, since=at(5), until=at(6), limit=200) < 1000
    assert reads_of(rig, search=task_id) < 1500

    paged = pages(rig, search="N29", detail="none")
    assert sum(len(page.runs) for page in paged) == 111
    nothing = rig.tsumugi.page_of_runs(search="nothing")
    assert (nothing.runs, nothing.scanned, nothing.scanned_to) == ([], 1000, at(2000))


def test_times_are_found_where_most_runs_were_deleted(crowd):
    kept = [0, 700, 701, 1900, 2999]
    for number in set(range(3000)).difference(kept):
        crowd.store.inner.place(Member(keys.index(), f"echo:n{number}-"), None)
    for time in 0, 1, 500, 700, 701, 702, 1900, 1901, 2999, 3000:
        assert len(ids(crowd, until=at(time))) == sum(number < time for number in kept)
        assert len(ids(crowd, since=at(time))) == sum(number >= time for number in kept)


@pytest.mark.parametrize("count", [1, 40])
def test_runs_that_were_stored_late_are_found_and_hide_no_others(memory_rig, count):
    rig = memory_rig
    frozen = rig.twin()

    def start(seconds):
        for second in seconds:
            rig.clock.now = NEW_YEAR + second
            rig.start(rig.echo, id=second, delay=DAY)

    def overtaken(draft):
        if rig.clock.now < NEW_YEAR + 599:
            start(range(200, 600))
        for number in range(count):
            lifecycle.start(draft, f"echo:late{number}", launch)

    start(range(200))
    launch = binding.launch_task(frozen.runtime.registry, "echo", Args(), NO_OPTIONS)
    frozen.commit(overtaken)
    start(range(600, 1150))
    late = [f"echo:late{number}" for number in range(count)][::-1]
    assert ids(rig, since=at(199), until=at(201)) == [*late, "echo:200", "echo:199"]
    paged = pages(rig, since=at(199), until=at(200), limit=7, flow="echo")
    assert [run.id for page in paged for run in page.runs] == [*late, "echo:199"]
    assert ids(rig, since=at(300), until=at(302)) == ["echo:301", "echo:300"]
    assert ids(rig, search=rig.tsumugi.run(late[0]).node("main").task_id) == late[:1]
    rig.drain()
    assert len(rig.tsumugi.select(until=at(200), state="COMPLETED").delete().done) == count
    assert keys.LATE_STARTS not in rig.store.inner.sets


def test_a_search_lists_exact_matches_first_and_each_run_once(rig):
    for name, key in ("a", 41), ("41", 41), ("b41", 41), ("order-1041", 0), ("c", 410), ("d41", 0):
        rig.start(rig.echo, id=name, tags={"order": key})
    found = [run.id[5:] for page in pages(rig, search=" 41 ", limit=1) for run in page.runs]
    assert found == ["b41", "41", "a", "d41", "order-1041"]
    for number, name in enumerate(found, 1):
        assert [i[5:] for i in ids(rig, search="41", before=f"echo:{name}")] == found[number:]


def test_a_task_id_of_a_canvas_is_found_in_a_flow_too(rig, monkeypatch):
    @rig.flow
    def flow(f):
        f.node("canvas", rig.echo.si(1) | rig.echo.si(2))

    runs = flow.start(), rig.tsumugi.start(rig.echo.si(1) | rig.echo.si(2))
    rig.drain()
    task_ids = runs[0].node("canvas:1").task_id, runs[1].node("main:1").task_id
    assert [ids(rig, search=task_id) for task_id in task_ids] == [[run.id] for run in runs]
    monkeypatch.setattr(searching, "NODES_OF_A_RUN", 2)
    page = rig.tsumugi.page_of_runs(search=task_ids[0], flow="flow")
    assert (page.runs, page.partly_scanned) == ([], [runs[0].id])


def test_each_number_of_the_summary_is_a_filter(rig, monkeypatch):
    @rig.workflow
    def job(i, step):
        if i == "wait":
            step.wait_for_event("go")
        return {}[i] if i == "key" else 1 / 0

    for value in "key", "zero", "zero", "wait":
        job.start(value)
    job.start("wait", deadline=1)
    rig.pass_time(2)
    stalled = rig.start(rig.echo)
    rig.claim().report(Lost("its worker was lost"))
    job.start(delay=60)
    job.start()

    echo, of_job = rig.tsumugi.summary()
    assert (of_job.active, of_job.waiting, of_job.unexamined, of_job.failed) == (1, 2, 0, 4)
    assert [len(ids(rig, flow="job", waiting=flag)) for flag in (False, True)] == [1, 2]
    errors = {error.type: error.count for error in of_job.errors}
    assert list(errors.items()) == [("ZeroDivisionError", 2), ("deadline", 1), ("KeyError", 1)]
    assert {kind: len(ids(rig, error_type=kind)) for kind in errors} == errors
    assert (echo.flow, echo.errors[0].type) == ("echo", "worker lost")
    assert ids(rig, stalled=True) == [stalled.id]
    [finding] = [f for f in rig.tsumugi.findings(broker=False) if f.kind == "stalled"]
    assert (finding.run_id, finding.node_id) == (stalled.id, "main")

    monkeypatch.setattr(summary, "_RUNNING_READ", 1)
    assert rig.tsumugi.summary()[1].unexamined == 1
