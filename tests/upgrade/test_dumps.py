"""What release 0.1.0 left in a store and a broker opens and finishes with today's code."""

from collections import Counter
from types import SimpleNamespace

import pytest

from tests.support.cluster import settle, states
from tests.support.servers import eventually
from tests.upgrade import dumps
from tests.upgrade.mix import ORDER

RESULTS = {
    "batched:queued": 10,
    "batched:unlisted": 1,
    "branches:failed": "said",
    "branches:resumed": "said",
    "catcher:caught": [51, "child"],
    "chatty:completed": "said",
    "crash:stalled": "survived",
    "diamond:joining": 6,
    "echo:delayed": "late",
    "echo:p0": 0,
    "echo:p7": 7,
    "flaky:again": 2,
    "flaky_by_function:again": 2,
    "grouped:first": 11,
    "grouped:second": 22,
    "grouped:third": 33,
    "grouped:fourth": 44,
    "half_listed:killed": sum(range(402)),
    "hang:killed": "again",
    "hang_capped:killed": 1,
    "hang_capped:parked": 2,
    "held:p1": 1,
    "held:p5": 5,
    "held:p9": 9,
    "impatient:waiting": "no answer",
    "interrupted:killed": ["before", "during"],
    "mendable:failed": ["before", "mended"],
    "narrow:parked": 3,
    "outer:waiting": 8,
    "parent:waiting": 7,
    "rated:first": 1,
    "rated:second": 2,
    "retrying:again": 1,
    "review:waiting": "accepted",
    "sleeper:asleep": [ORDER, ORDER],
    "strict:failed": 1,
    "tolerant:completed": 1,
    "tolerant:partial": 1,
    "tree:growing": "grown",
    "values:stored": [ORDER, ORDER, ORDER, {"0": (1, b"2")}, 1],
    "wide:windowed": sum(range(135)),
}
OTHER_ENDS = {
    "echo:withdrawn": "CANCELLED",
    "hang:cancelling": "CANCELLED",
    "hang_once:killed": "FAILED",
    "review:cancelled": "CANCELLED",
    "review:tidying": "CANCELLED",
    "trip:cancelled": "CANCELLED",
    "trip:overdue": "FAILED",
}
RESUMED = ("branches:failed", "crash:stalled", "mendable:failed", "strict:failed")
ASLEEP = "hibernator:asleep"


@pytest.fixture(scope="module", params=dumps.KINDS)
def upgraded(request, tmp_path_factory):
    """Loads a dump, reads it, and then lets a worker finish it."""
    folder = tmp_path_factory.mktemp("upgrade")
    with dumps.installation(request.param, folder, tsumugi_lease=2) as (store, cluster):
        recorded = dumps.load(request.param, store, cluster.app)
        read = dumps.statuses(cluster)
        cluster.kit.open("upgraded")
        worker = cluster.worker("-Q", ",".join(dumps.QUEUES))
        run = cluster.tsumugi.run
        run("review:waiting").send("verdict", "accepted")
        run("grouped:first").send("go", 10)
        for run_id in RESUMED:
            run(run_id).resume()
        for run_id in (*RESULTS, *OTHER_ENDS):
            if not run_id.startswith("held:"):
                settle(run(run_id))
        while_paused = {run(f"held:p{n}").node("main").state for n in (1, 5, 9)}
        cluster.tsumugi.unpause(cluster.held)
        ends = {run_id: settle(run(run_id)) for run_id in (*RESULTS, *OTHER_ENDS)}
        yield SimpleNamespace(
            cluster=cluster,
            worker=worker,
            recorded=recorded,
            read=read,
            while_paused=while_paused,
            ends=ends,
            run=run,
            did=lambda *start: [entry[-2] for entry in cluster.kit.effects(*start)],
        )


def known_part(now, then):
    """Statuses may have gained fields."""
    if isinstance(now, dict) and isinstance(then, dict):
        if now.keys() == {"total", "succeeded", "failed", "cancelled"}:
            # 0.1.0 showed these for a `FanOut` in a payload that had not collected them.
            now = {"results": {}, "errors": {}} | now
        return {key: known_part(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(known_part, now, then))
    return now


def recorded(upgraded, kind):
    return {
        tuple(name.split(" ")[1:]): status
        for name, status in upgraded.recorded.items()
        if name.startswith(f"{kind} ")
    }


def test_the_dump_has_every_state_and_each_of_its_runs_is_checked(upgraded):
    runs, nodes = recorded(upgraded, "run").values(), recorded(upgraded, "node").values()
    finished = {"COMPLETED", "FAILED", "CANCELLED"}
    assert {run["state"] for run in runs} == finished | {"SCHEDULED", "RUNNING"}
    assert {node["state"] for node in nodes} == finished | {
        *("PENDING", "SCHEDULED", "QUEUED", "RUNNING", "WAITING", "STALLED", "SKIPPED")
    }
    assert {run["id"] for run in runs if not run["parent_id"]} == {*RESULTS, *OTHER_ENDS, ASLEEP}


def test_statuses_read_as_they_were_recorded(upgraded):
    assert upgraded.read.keys() == upgraded.recorded.keys()
    for name, status in upgraded.recorded.items():
        if name.startswith("run ") and status["state"] == "RUNNING" and not status["waiting_for"]:
            # 0.1.0 did not say there what its nodes wait for.
            status = {field: value for field, value in status.items() if field != "waiting_for"}
        assert known_part(upgraded.read[name], status) == status, name


def test_every_run_ends_as_it_should(upgraded):
    ends = {run_id: (end.state, end.result) for run_id, end in upgraded.ends.items()}
    assert ends == {run_id: ("COMPLETED", result) for run_id, result in RESULTS.items()} | {
        run_id: (state, None) for run_id, state in OTHER_ENDS.items()
    }
    assert "The keeper failed" not in upgraded.worker.log
    assert "Could not" not in upgraded.worker.log


def test_nothing_that_had_finished_runs_again(upgraded):
    for (run_id, node_id), node in recorded(upgraded, "node").items():
        if node["state"] in ("COMPLETED", "CANCELLED"):
            assert upgraded.did(run_id, node_id) == [], (run_id, node_id)
    assert upgraded.did("sleeper:asleep") == ["after"]
    assert upgraded.did("catcher:caught") == []
    assert upgraded.did("interrupted:killed") == upgraded.did("mendable:failed") == ["body"]
    assert upgraded.did("flaky:again") == upgraded.did("flaky_by_function:again") == ["attempt 2"]
    assert upgraded.did("retrying:again") == ["retry 1"]
    assert upgraded.did("tolerant:partial", "each:1") == []


def test_nothing_runs_twice(upgraded):
    effects = Counter(e for e in upgraded.cluster.kit.effects() if e != ("listing",))
    assert [effect for effect, count in effects.items() if count > 1] == []
    assert len(upgraded.did("wide:windowed")) == 135 + 1
    assert len(upgraded.did("half_listed:killed")) == 402 + 1


def test_a_killed_payment_is_not_repeated(upgraded):
    assert states(upgraded.run("hang_once:killed")) == {"main": "STALLED"}
    assert upgraded.did("hang_once:killed") == upgraded.did("hang:cancelling") == []


def test_pending_clean_ups_run(upgraded):
    for run_id in ("trip:cancelled", "trip:overdue"):
        assert upgraded.did(run_id) == ["cancel hotel", "cancel flight"]
    assert states(upgraded.run("review:tidying"))["tidy"] == "COMPLETED"


def test_a_group_keeps_its_order(upgraded):
    order = [e[0] for e in upgraded.cluster.kit.effects() if e[2:3] == ("end",)]
    assert order == [f"grouped:{name}" for name in ("first", "second", "third", "fourth")]


def test_a_pause_holds_and_its_nodes_keep_their_priorities(upgraded):
    assert upgraded.while_paused == {"SCHEDULED"}
    starts = [upgraded.run(f"held:p{n}").node("main").started_at for n in (9, 1)]
    assert starts == sorted(starts)


def test_a_long_sleep_goes_on(upgraded):
    [step] = upgraded.run(ASLEEP).node("main").steps
    [was] = upgraded.recorded[f"node {ASLEEP} main"]["steps"]
    assert step.state == "sleeping"
    assert was["at"].startswith(f"{step.at:%Y-%m-%dT%H:%M:%S}")


def test_the_schedule_fires_with_its_stored_input(upgraded):
    run_id = eventually(lambda: upgraded.cluster.tick.schedules()[0].last_run_id)
    assert upgraded.run(run_id).wait(60) == ORDER


def test_no_place_in_a_limit_is_left_taken(upgraded):
    limits = upgraded.cluster.tsumugi.limits()
    # The rate's place lasts for its period, and the schedule keeps firing.
    others = [limit for limit in limits if "rated" not in limit.name and "tick" not in limit.name]
    assert [limit for limit in others if limit.in_use or limit.waiting] == []
