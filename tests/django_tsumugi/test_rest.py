import dataclasses
import json
import re

import pytest
import schemathesis
from django.core.handlers.wsgi import WSGIHandler
from django.core.signals import request_finished, request_started
from django.db import close_old_connections
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

import celery_tsumugi
from django_tsumugi.rest import schemas
from tests.django_tsumugi.shop import RUNS, TOKEN

HEADERS = {"Authorization": f"Bearer {TOKEN}"}


def test_a_run_is_started_read_and_resumed(shop, api):
    order = {"customer": "amqp://me:hunter2@mq", "card": "hunter3", "parcels": 20}
    start = {"flow": "checkout", "input": order, "id": 7, "group": "west"}
    assert api("POST", "runs", start, 201) == {
        "id": "checkout:7",
        "state": "RUNNING",
        "created": True,
    }
    assert api("POST", "runs", start)["created"] is False
    shop.settle()
    run, nodes = api("GET", "runs/checkout:7"), api("GET", "runs/checkout:7/nodes")
    assert (run["state"], run["error_node"], run["group"]) == ("FAILED", "charge", "west")
    assert run["counts"] == {"COMPLETED": 19, "FAILED": 3, "SKIPPED": 1}
    charge = nodes["nodes"][1]
    assert charge["payload"] == {"customer": "amqp://me:***@mq", "card": "**********"}
    assert charge["logs"][1]["attempt"] == 2
    assert "hunter" not in json.dumps([run, nodes, api("GET", "runs")])
    shop.broken = False
    assert api("POST", "runs/checkout:7/resume")["resumes"] == 1
    shop.settle()
    assert api("GET", "runs/checkout:7")["result"] == "receipt for amqp://me:***@mq"
    assert api("POST", "runs/checkout:7/resume", {"from_node": "ship"})["state"] == "RUNNING"


def test_runs_and_nodes_come_in_pages(shop, api):
    shop.failed("a", parcels=30), shop.waiting(), shop.failed("b")

    def ids(path, key):
        page = api("GET", path)
        return [each["id"] for each in page[key]], page["next"]

    assert ids("runs?state=FAILED&limit=1", "runs") == (["checkout:b"], "checkout:b")
    assert ids("runs?flow=checkout&limit=1&before=checkout:b", "runs") == (["checkout:a"], None)
    path = "runs/checkout:a/nodes?parent=labels&failed=true&limit=2"
    assert ids(path, "nodes") == (["labels:9", "labels:19"], "labels:19")
    assert ids(f"{path}&after=labels:19", "nodes") == (["labels:29"], None)


def test_events_and_cancel(shop, api):
    run, other = shop.remind.start(), shop.waiting()
    api("POST", f"runs/{run.id}/events/reply/1", {"value": {"ok": True}})
    api("POST", f"runs/{run.id}/events/reply/1", {"value": 2}, 409)
    api("POST", f"runs/{other.id}/cancel", {"grace": 0})
    shop.settle()
    assert (run.wait(0), other.status().state) == ({"ok": True}, "CANCELLED")


@pytest.mark.parametrize("is_bulk", [False, True])
def test_terminate(shop, api, is_bulk):
    run = shop.remind.start()
    shop.rig.claim()
    as_of = shop.rig.tsumugi.select().as_of.isoformat()
    path, body = ("bulk/cancel", {"as_of": as_of}) if is_bulk else (f"runs/{run.id}/cancel", {})
    refusal = api("POST", path, body | {"terminate": True, "grace": 1}, 422)
    assert refusal["problems"][0]["field"] == "terminate"
    api("POST", path, body | {"terminate": True})
    status = run.status()
    assert (status.state, status.actions[-1].details["terminate"]) == ("CANCELLED", True)


def test_messages(shop, api):
    @shop.rig.workflow
    def chat(i, step):
        return [step.receive(f"line {n}", "say/1").value for n in range(2)]

    run = chat.start()
    path, bodies = f"runs/{run.id}/messages/say/1", [{"value": 1, "id": 7}] * 2 + [{"value": 2}]
    assert [api("POST", path, body)["posted"] for body in bodies] == [True, False, True]
    shop.settle()
    assert run.wait(0) == [1, 2]
    api("POST", path, {}, 409)


def test_flows_and_schedules(shop, api):
    flows = {flow["name"]: flow for flow in api("GET", "flows")}
    assert flows["remind"]["kind"] == "workflow"
    assert flows["checkout"]["input_schema"]["required"] == ["customer"]
    assert flows["checkout"]["nodes"][2]["after"] == ["charge", "labels"]
    shop.checkout.upsert_schedule(
        "daily", cron="@daily", input={"customer": "A", "card": "hunter2"}
    )
    [schedule] = api("GET", "schedules")
    assert schedule["next_run_at"] == "2026-01-02T00:00:00Z"
    assert "hunter2" not in json.dumps([schedule, flows]).replace("default-card", "hunter2")
    assert api("GET", "schedules?flow=remind") == []
    started = api("POST", "schedules/checkout/daily/run", status=201)
    assert shop.tsumugi.run(started["id"]).status().input.customer == "A"


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("GET", "runs/checkout:gone", "", 404),
        ("GET", "runs/checkout:failed/nodes?parent=gone", "", 404),
        ("GET", "schedules?flow=gone", "", 404),
        ("POST", "schedules/remind/gone/run", "", 404),
        ("POST", "runs", {"flow": "echo", "input": {"value": 1}}, 404),
        ("POST", "runs/checkout:failed/resume", {"from_node": "gone"}, 404),
        ("POST", "runs", {"flow": "approved", "id": "waiting", "if_exists": "raise"}, 409),
        ("POST", "runs/checkout:failed/cancel", "", 409),
        ("POST", "runs/checkout:failed/events/x", "", 409),
        ("POST", "runs/approved:waiting/resume", "", 409),
        ("POST", "runs", {"flow": "remind", "input": "x" * 2000}, 413),
        ("POST", "runs/approved:waiting/events/x", {"value": "x" * 2000}, 413),
        pytest.param("POST", "runs", " " * 3_000_000, 413, id="huge body"),
        pytest.param("POST", "runs", "[" * 100_000, 422, id="deep body"),
        ("POST", "runs", "{", 422),
        ("POST", "runs", "", 422),
        ("POST", "runs", {"flow": "remind", "queue": "other"}, 422),
        ("POST", "runs", {"flow": "remind", "id": "a b"}, 422),
        ("POST", "runs", '{"flow": "remind", "delay": NaN}', 422),
        ("GET", "runs?state=DONE", "", 422),
        ("GET", "runs?limit=0", "", 422),
    ],
)
def test_refusals(shop, api, method, path, body, status):
    shop.rig.runtime.registry.settings = dataclasses.replace(
        shop.tsumugi.settings, max_value_size=1000
    )
    shop.failed(), shop.waiting()
    assert api(method, path, body, status)["detail"]
    assert len(shop.tsumugi.runs()) == 2


def test_a_start_at_the_end_of_time_spoils_no_list(api):
    api("POST", "runs", {"flow": "remind", "at": "9999-12-31T23:59:59-23:00"}, 201)
    assert "9999-12-30" in api("GET", "runs")["runs"][0]["waiting_for"]


def test_problems_name_their_fields(api):
    def fields(body):
        return [problem["field"] for problem in api("POST", "runs", body, 422)["problems"]]

    order = {"address": {}}
    assert fields({"flow": "checkout", "input": order}) == ["input.customer", "input.address.city"]
    wrong = [("delay", "soon"), ("delay", -1), ("id", 1.5), ("id", "a b"), ("id", True)]
    wrong += [("group", ""), ("priority", 10**9), ("deadline", 0), ("tags", {"a b": 1})]
    for name, value in wrong:
        assert fields({"flow": "remind", name: value}) == [name]


@pytest.mark.parametrize("name", ["a/b", "a/nodes/b", "a/events/b", "a/node/b"])
def test_an_id_may_hold_a_slash(shop, operator, api, name):
    run = shop.rig.start(name, 1)
    assert api("GET", f"runs/{run.id}")["id"] == run.id
    assert api("GET", f"runs/{run.id.replace('/', '%2F')}/nodes")["nodes"][0]["task"] == name
    assert api("GET", f"runs/{run.id}/nodes/main")["task"] == name
    assert operator.get(f"{RUNS}{run.id}/").status_code == 200
    assert api("POST", f"runs/{run.id}/events/then/cancel")["state"] == "RUNNING"
    assert api("POST", f"runs/{run.id}/cancel")["state"] == "CANCELLED"


@pytest.mark.parametrize("kind", ["events", "messages"])
@pytest.mark.parametrize("name", ["b:c", "b:c/nodes", "b:c/d"])
def test_a_colon_in_a_name_is_not_taken_for_that_of_an_id(shop, api, client_of, kind, name):
    assert "'a'" in api("POST", f"runs/a/{kind}/{name}", status=404)["detail"]
    assert client_of("anonymous").put(f"/api/runs/a/{kind}/{name}").status_code == 405
    api("POST", f"runs/{shop.waiting().id}/{kind}/{name}")


def test_a_schedule_is_created_changed_and_deleted(shop, api):
    path, body = "schedules/checkout/morning", {"cron": "0 9 * * *", "input": {"customer": "A"}}
    assert api("PUT", path, body)["next_run_at"] == "2026-01-01T09:00:00Z"
    assert api("PUT", path, body | {"tz": "Asia/Tokyo"})["next_run_at"] == "2026-01-02T00:00:00Z"
    for change, field in (
        ({"cron": "often"}, "cron"),
        ({"tz": "Mars"}, "tz"),
        ({"input": {}}, "input.customer"),
    ):
        assert [p["field"] for p in api("PUT", path, body | change, 422)["problems"]] == [field]
    assert api("PUT", f"{path} x", body, 422)["problems"][0]["field"] == "schedule_id"
    assert [schedule.tz for schedule in shop.checkout.schedules()] == ["Asia/Tokyo"]
    api("DELETE", path)
    api("DELETE", path, status=404)
    assert shop.checkout.schedules() == []


@pytest.mark.parametrize("name", ["Run", "Node", "Attempt", "Step", "Schedule"])
def test_the_document_describes_every_field_of_a_status(name):
    fields = dataclasses.fields(getattr(celery_tsumugi, f"{name}Status"))
    assert set(getattr(schemas, name).model_fields) == {field.name for field in fields}


@pytest.fixture
def wsgi(shop):
    """As Django's test client does, it leaves the test's transaction open."""
    for signal in request_started, request_finished:
        signal.disconnect(close_old_connections)
    yield WSGIHandler()
    for signal in request_started, request_finished:
        signal.connect(close_old_connections)


def test_schemathesis_finds_no_server_error(shop, wsgi):
    schema = schemathesis.openapi.from_wsgi("/api/openapi.json", wsgi, headers=HEADERS)
    # Random names would never get past a 404.
    known = {
        "flow": ["remind", "checkout"],
        "schedule_id": ["daily"],
        "node_id": ["approval", "charge"],
        "cron": ["@daily"],
        "tz": ["UTC"],
        "start": ["2025-12-30T00:00:00Z"],
        "end": ["2025-12-31T00:00:00Z"],
    }
    checks = [not_a_server_error, status_code_conformance, response_schema_conformance]
    succeeded = set()

    @settings(
        max_examples=15,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(data=st.data())
    def fuzz(operation, mode, data):
        case = data.draw(operation.as_strategy(generation_mode=mode))
        for part in case.path_parameters, case.body:
            for name in sorted(known.keys() & part.keys()) if isinstance(part, dict) else ():
                part[name] = data.draw(st.sampled_from([*known[name], part[name]]))
        if case.call_and_validate(headers=HEADERS, checks=checks).status_code < 300:
            succeeded.add(operation.label)

    operations = [result.ok() for result in schema.get_all_operations()]
    for number, operation in enumerate(operations):
        # Hypothesis tries the first one first, so each operation succeeds at least once.
        shop.remind.upsert_schedule("daily", cron="@daily")
        runs = [shop.waiting(number).id, shop.failed(number).id]
        known["run_id"] = runs[::-1] if re.search("resume$|^DELETE", operation.label) else runs
        fuzz(operation, schemathesis.GenerationMode.POSITIVE)
        if operation.body or operation.path.endswith(("runs", "nodes")):
            fuzz(operation, schemathesis.GenerationMode.NEGATIVE)
    assert {operation.label for operation in operations} == succeeded
