"""Traces, metrics and log records of a real worker."""

from collections import Counter

import pytest


@pytest.fixture(scope="module", params=[False, True], ids=["alone", "beside-celerys-own"])
def seen(request, new_shared_cluster):
    log_format = "%(tsumugi_run_id)s %(tsumugi_node_id)s %(message)s"
    c = new_shared_cluster("traced", worker_log_format=log_format)
    worker = c.worker("-P", "solo")
    c.set_up.delay(request.param).get(60)
    c.run = c.tsumugi.run(c.begin.delay().get(60))
    c.run.wait(60)
    c.found, c.points, c.units = c.dump.delay().get(60)
    c.instrumented, c.log = request.param, worker.log
    worker.kill()
    return c


def named(seen, name):
    return [span for span in seen.found if span["name"] == name]


def test_one_trace_leads_from_the_caller_through_retries_subflows_and_sleeps(seen):
    (request,), (start,) = named(seen, "request"), named(seen, "start outer")
    assert start["parent"] == request["id"]
    passes = [span for span in seen.found if "tsumugi.node.id" in span]
    assert [(span["tsumugi.node.id"], span["tsumugi.attempt"], span["ok"]) for span in passes] == [
        ("flaky", 1, False),
        ("flaky", 2, True),
        ("main", 1, True),
        ("main", 1, True),
        ("each:0", 1, True),
        ("each:1", 1, True),
    ]
    (step,), (sleep,) = named(seen, "step first"), named(seen, "wait nap")
    assert {span["trace"] for span in (*passes, step, sleep)} == {request["trace"]}
    assert (step["parent"], sleep["parent"]) == (passes[2]["id"], passes[3]["id"])
    assert (passes[1]["mine"], step["mine"]) == ("in a task", "in a step")
    assert sleep["seconds"] >= 0.19


def test_no_span_is_doubled(seen):
    ours, celerys = len(named(seen, "run flaky")), len(named(seen, "run/flaky"))
    assert (ours, celerys) == ((0, 2) if seen.instrumented else (2, 0))


def test_metrics(seen):
    totals = Counter()
    for name, _, value in seen.points:
        totals[name] += value
    assert {name: total for name, total in totals.items() if name.startswith("tsumugi")} == {
        "tsumugi.runs.finished": 2,
        "tsumugi.nodes.finished": 6,
        "tsumugi.attempts.failed": 1,
        "tsumugi.node.queue_wait": 6,
        "tsumugi.node.duration": 6,
        "tsumugi.runs.delayed": 1,
        "tsumugi.runs.active": 0,
        "tsumugi.runs.failed": 0,
        "tsumugi.work.waiting": 0,
    }
    assert ["tsumugi.runs.finished", {"flow": "outer", "state": "COMPLETED"}, 1] in seen.points


def test_every_metric_has_a_unit(seen):
    units = {name: unit for name, unit in seen.units.items() if name.startswith("tsumugi")}
    assert all(units.values())
    assert (units["tsumugi.runs.active"], units["tsumugi.node.duration"]) == ("{run}", "ms")


def test_a_failed_span_names_the_type_of_its_error(seen):
    types = [span.get("error.type") for span in named(seen, "run flaky")]
    assert types == ([] if seen.instrumented else ["ConnectionError", None])


def test_log_records_carry_the_run_and_the_node(seen):
    assert f"{seen.run.id} flaky a line of the task" in seen.log
