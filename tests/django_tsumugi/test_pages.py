import re

import pytest
from celery import Celery
from django.test import override_settings

from celery_tsumugi import Tsumugi
from tests.django_tsumugi.shop import (
    RUNS,
    Tab,
    hidden_of,
    links_of,
    listed,
    next_page,
    submit,
    text_of,
)
from tests.support.features import POSTGRES_DRIVER
from tests.support.servers import free_port

ADMIN = "/admin/django_tsumugi/"


def test_the_list_tells_how_each_run_stands(shop, operator):
    shop.failed(parcels=20)
    text = text_of(operator.get(RUNS))
    assert "checkout:failed charge: ConnectionError: no answer for Ann FAILED 23/23 2 " in text
    assert " 1.0 s" in text


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"flow": "", "state": "", "group": ""}, ["checkout:b", "remind:a", "checkout:a"]),
        ({"flow": "checkout"}, ["checkout:b", "checkout:a"]),
        ({"state": "FAILED"}, ["checkout:a"]),
        ({"group": "x&y"}, ["checkout:b", "remind:a"]),
        ({"group": "x&y", "flow": "remind"}, ["remind:a"]),
        ({"q": " checkout:a "}, ["checkout:a"]),
        ({"q": "a"}, ["remind:a", "checkout:a"]),
        ({"q": "ECKOU"}, ["checkout:b", "checkout:a"]),
        ({"q": "ECKOU", "group": "x&y"}, ["checkout:b"]),
        ({"q": "1041"}, ["checkout:b", "remind:a"]),
        ({"tag": "order=1041"}, ["checkout:b", "remind:a"]),
        ({"tag": ["order=1041", "items=a=b", ""]}, ["remind:a"]),
        ({"error": "ConnectionError"}, ["checkout:a"]),
        ({"state": "active", "flow": "checkout"}, ["checkout:b"]),
        ({"since": "2026-01-01 00:00:03"}, ["checkout:b", "remind:a"]),
        ({"until": "2026-01-01T09:00:03+09:00"}, ["checkout:a"]),
        ({"q": "no\0such"}, []),
        ({"q": "checkout:a", "state": "COMPLETED"}, []),
        ({"q": "checkout:a", "state": "FAILED"}, ["checkout:a"]),
    ],
)
def test_filters_and_search(shop, operator, query, expected):
    shop.failed("a")
    shop.remind.start(id="a", group="x&y", tags={"order": 1041, "items": "a=b"})
    shop.checkout.start({"customer": "Bo"}, id="b", group="x&y", tags={"order": 1041})
    assert listed(operator.get(RUNS, query)) == expected


def test_a_run_is_found_by_a_task_id_and_by_the_link_on_its_tag(shop, operator):
    run, _ = shop.remind.start(tags={"items": "a&b"}), shop.remind.start()
    assert listed(operator.get(RUNS, {"q": run.node("main").task_id})) == [run.id]
    link = next(link for link in links_of(operator.get(f"{RUNS}{run.id}/")) if "?tag=" in link)
    assert listed(operator.get(link)) == [run.id]


def test_the_list_says_what_each_run_waits_for(shop, operator):
    shop.waiting(), shop.remind.start()
    text = text_of(operator.get(RUNS))
    assert "Waits for the event 'approval'" in text
    assert "Waits for a worker on queue" in text


def test_a_redo_is_marked_and_the_wait_for_it_is_no_work(shop, operator):
    shop.broken = False
    run = shop.checkout.start({"customer": "Ann"})
    shop.rig.pass_time(3600)
    run.resume("charge")
    shop.settle()
    assert "Duration 0 ms" in text_of(operator.get(f"{RUNS}{run.id}/"))
    text = text_of(operator.get(f"{RUNS}{run.id}/node/charge/"))
    assert "Duration 0 ms" in text
    assert "Attempt 1: completed before any resume; redone" in text


def test_a_subflows_failed_children_show_on_its_parent(shop, operator):
    @shop.rig.flow
    def inner(f):
        f.fan_out("each", shop.rig.boom, over=lambda i, d: [1, 2], max_failures=None)

    @shop.rig.flow
    def outer(f):
        f.subflow("below", inner)

    run = outer.start()
    shop.settle()
    page = operator.get(f"{RUNS}{run.id}/")
    assert 'class="node tone-partial" data-node="below"' in page.text
    assert f"{run.node('below').child_run_id} , 2 failed" in text_of(page)


def test_the_overview_leads_to_what_is_wrong(shop, operator, api):
    failed, waiting, active = shop.failed(), shop.waiting(), shop.remind.start()
    shop.tsumugi.pause("charge")
    page = operator.get(f"{ADMIN}overview/")
    text = text_of(page)
    for said in (
        "charge is paused.",
        "1 run has failed",
        "checkout 0 0 1 1 \N{MULTIPLICATION SIGN} ConnectionError",
    ):
        assert said in text
    leads_to = {link.rpartition("&")[2]: link for link in links_of(page) if "&" in link}
    assert {name: listed(operator.get(link)) for name, link in leads_to.items()} == {
        "state=FAILED": [failed.id],
        "error=ConnectionError": [failed.id],
        "state=waiting": [waiting.id],
        "state=active": [active.id],
    }
    reply = api("GET", "overview")
    assert {flow["flow"]: flow["failed"] for flow in reply["flows"]}["checkout"] == 1
    assert "paused" in [finding["kind"] for finding in reply["findings"]]


def test_the_overview_leads_to_a_stalled_node_that_can_be_marked_as_done(shop, operator):
    @shop.rig.flow
    def once(f):
        f.node("charge", shop.rig.echo)

    run = once.start()
    shop.rig.claim()
    shop.rig.dispatch_ids.clear()
    shop.rig.pass_time(60)
    url = f"{RUNS}{run.id}/node/charge/"
    assert url in links_of(operator.get(f"{ADMIN}overview/"))
    assert listed(operator.get(RUNS, {"state": "stalled"})) == [run.id]
    assert any("/complete/" in link for link in links_of(operator.get(url)))


def test_paging_keeps_the_filter(shop, operator):
    ids = [shop.remind.start(id=n).id for n in range(100) if shop.approved.start()][::-1]
    first = operator.get(RUNS, {"flow": "remind"})
    second = operator.get(next_page(first))
    assert (listed(first), listed(second), next_page(second)) == (ids[:50], ids[50:], None)


def test_a_run_shows_where_and_why_it_failed(shop, operator):
    page = operator.get(f"{RUNS}{shop.failed(parcels=20).id}/")
    text = text_of(page)
    assert "Failed at charge : ConnectionError: no answer for Ann" in text
    assert "COMPLETED · 18/20 · 2 failed" in text
    assert "labels:3" not in page.text
    tones = re.findall(r'class="node tone-(\w+)" data-node="(\w+)"', page.text)
    assert tones == [("partial", "labels"), ("failed", "charge"), ("skipped", "ship")]
    assert 'class="tone-failed" x="0.00%" width="100.00%"' in page.text


def test_a_fan_out_opens_on_its_failed_children_and_pages_through_all(shop, operator):
    url = f"{RUNS}{shop.failed(parcels=60).id}/node/labels/"

    def children(page):
        return [int(number) for number in re.findall(r">labels:(\d+)</a>", page.text)]

    failed = operator.get(url)
    assert children(failed) == [9, 19, 29, 39, 49, 59]
    assert "ValueError: no carrier for 19" in text_of(failed)
    first = operator.get(url, {"show": "all"})
    assert children(first) + children(operator.get(next_page(first))) == list(range(60))


def test_cancelled_children_are_counted_apart(shop, operator, api):
    @shop.rig.flow
    def hasty(f):
        f.fan_out("each", shop.rig.boom, over=lambda i, d: [1, 2, 3], fail_fast=True)
        f.on_failure("alert", shop.rig.echo)

    run = hasty.start()
    shop.settle()
    assert "2 cancelled" in text_of(operator.get(RUNS))
    assert re.search("Cancelled children ?2", text_of(operator.get(f"{RUNS}{run.id}/")))
    assert "1 failed and 2 cancelled" in text_of(operator.get(f"{RUNS}{run.id}/node/each/"))
    page = operator.get(f"{RUNS}{run.id}/node/each/", {"show": "cancelled"})
    listed = re.findall(r">(each:\d)</a>", page.text)
    assert [run.node(child).state for child in listed] == ["CANCELLED"] * 2
    assert len(run.children("each", failed=True, cancelled=True)) == 3
    assert "commonest error types" in text_of(operator.get(RUNS, {"error": "Nothing"}))
    for reply in api("GET", f"runs/{run.id}"), api("GET", f"runs/{run.id}/nodes")["nodes"][0]:
        assert (reply["failed_children"], reply["cancelled_children"]) == (1, 2)


def test_a_node_shows_each_attempt_with_its_traceback_logs_and_progress(shop, operator):
    run = shop.failed()
    shop.broken = False
    run.resume()
    shop.settle()
    text = text_of(operator.get(f"{RUNS}{run.id}/node/charge/"))
    attempts = [("3", "completed"), ("2", "failed"), ("1", "failed")]
    assert re.findall(r"Attempt (\d): (\w+)", text) == attempts
    assert "completed after resume 1; this one stands" in text
    assert text.count("failed before any resume") == 2
    assert text.count("raise ConnectionError(") == 2
    assert text.count("charging Ann") == 3
    assert 'Payload { "customer": "Ann", "card": "**********" }' in text
    assert 'Result "receipt for Ann"' in text
    assert 'Progress { "stage": "authorising" }' in text


def test_a_node_tells_why_it_was_skipped_or_what_it_waits_for(shop, operator):
    run = shop.failed()
    reason = run.node("ship").error
    assert f"Skipped: {reason}" in text_of(operator.get(f"{RUNS}{run.id}/node/ship/"))
    pending = operator.get(f"{RUNS}{shop.waiting().id}/node/order/")
    assert "Waits for approval" in text_of(pending)
    run = shop.remind.start("Bo")
    shop.settle()
    text = text_of(operator.get(f"{RUNS}{run.id}/node/main/"))
    assert "Waits for the event 'reply/1'" in text
    assert re.search(r'look up done [\d: -]+ UTC "Bo" reply/1 waiting', text)


def test_parent_and_child_runs_link_to_each_other(shop, operator):
    parent = shop.waiting()
    parent.send("approval", {"customer": "Bo"})
    shop.settle()
    parent_url, child_url = f"{RUNS}{parent.id}/", f"{RUNS}{parent.node('order').child_run_id}/"
    assert child_url in links_of(operator.get(parent_url))
    assert child_url in links_of(operator.get(f"{parent_url}node/order/"))
    from_child = links_of(operator.get(child_url))
    assert parent_url in from_child
    assert f"{child_url}resume/" not in from_child


def test_a_run_of_a_task_opens_whatever_its_name(shop, operator):
    run = shop.rig.start("jobs/send mail?", 1)
    url = next(link for link in links_of(operator.get(RUNS)) if "jobs" in link)
    assert run.id in text_of(operator.get(url))
    assert "jobs/send mail?" in text_of(operator.get(f"{url}node/main/"))


def test_flows_schedules_and_limits(shop, operator):
    assert "checkout Flow 3 All · Failed Start remind Workflow 1" in text_of(
        operator.get(f"{ADMIN}flow/")
    )
    assert operator.get(f"{ADMIN}flow/checkout/").text.count('class="edge"') == 2
    shop.remind.upsert_schedule("hourly", cron="0 * * * *")
    shop.rig.pass_time(3601)
    text = text_of(operator.get(f"{ADMIN}schedule/"))
    assert (
        "group hourly 0 * * * * UTC 2026-01-01 02:00:00 UTC 2026-01-01 01:00:00 UTC RUNNING" in text
    )
    runs = [shop.checkout.start({"customer": "Bo"}) for _ in range(4)]
    for run in runs[:3]:
        shop.rig.claim("charge", run)
    # The fourth is parked when it is sent, or else when it is claimed.
    if "charge" in shop.rig.queued:
        shop.rig.claim("charge")
    assert "concurrency of charge 3 of 3 1" in text_of(operator.get(f"{ADMIN}limit/"))


def test_a_child_is_found_by_its_key(shop, operator, api):
    url = f"{RUNS}{shop.failed(parcels=60).id}/node/labels/"
    for key in "57", " labels:57":
        assert operator.get(url, {"key": key}).url == url.replace("labels", "labels:57")
    for key in "60", "a/b\0":
        assert "labels has no child with this key" in text_of(operator.get(url, {"key": key}))
    assert api("GET", "runs/checkout:failed/nodes/labels:57")["result"] == 57
    api("GET", "runs/checkout:failed/nodes/labels:60", status=404)


def test_every_time_names_its_zone(shop, operator):
    shop.remind.upsert_schedule("morning", cron="0 9 * * *", tz="Asia/Tokyo")
    assert "2026-01-02 09:00:00 JST" in text_of(operator.get(f"{ADMIN}schedule/"))
    run = shop.failed()
    submit(operator, f"{RUNS}{run.id}/resume/")
    for path in "run/", f"run/{run.id}/", f"run/{run.id}/node/charge/":
        with override_settings(TIME_ZONE="America/Sao_Paulo"):
            zones = re.findall(r"\d\d:\d\d:\d\d ?(\S*)", text_of(operator.get(ADMIN + path)))
        assert "UTC-03" in zones
        assert set(zones) == {"UTC-03"}, path


def test_a_flows_page_shows_its_schedules_and_the_pauses_that_hold_it_up(shop, operator):
    shop.approved.upsert_schedule("daily", cron="@daily", input="warp", group="west")
    shop.tsumugi.pause("charge")
    text = text_of(operator.get(f"{ADMIN}flow/approved/"))
    for said in "charge is paused", "daily group west @daily", '"warp"', "Legend":
        assert said in text
    other = text_of(operator.get(f"{ADMIN}flow/remind/"))
    assert "paused" not in other
    assert "daily" not in other


def test_an_update_leaves_a_message_for_the_tab_that_it_is_meant_for(shop, operator):
    submit(operator, f"{RUNS}{shop.failed().id}/resume/")
    assert "Resumed:" not in operator.get(RUNS, headers={"X-Tsumugi-Update": "1"}).text
    assert "Resumed:" in operator.get(RUNS).text


def test_stored_text_is_escaped_and_secrets_are_masked(shop, operator):
    text = "<script>alert(1)</script> redis://me:hunter2@db/0 \ud800"
    run = shop.checkout.start({"customer": text[:-1], "card": "hunter3"}, group=text)
    other = shop.remind.start({text: text})
    shop.settle()
    paths = ["", f"{run.id}/", f"{run.id}/node/charge/", f"{other.id}/node/main/"]
    for page in (operator.get(RUNS + path) for path in paths):
        assert "<script>alert(1)</script> redis://me:***@db/0" in text_of(page)
        assert "<script>alert" not in page.text
        assert "hunter" not in page.text
    page = operator.get(RUNS, {"q": '"><img>', "flow": "<img>", "group": '"><img>'})
    assert "<img>" not in page.text


def test_a_huge_value_is_cut(shop, operator):
    page = operator.get(f"{RUNS}{shop.remind.start('x' * 1_000_000).id}/")
    assert "980,002 more characters" in page.text
    assert len(page.text) < 50_000


@pytest.mark.parametrize(
    ("path", "status", "said"),
    [
        ("run/checkout:gone/", 404, "No run 'checkout:gone'"),
        ("run/checkout:gone/cancel/", 404, "No run 'checkout:gone'"),
        ("run/checkout:failed/node/chrage/", 404, "did you mean 'charge'"),
        ("run/checkout:failed/?after=x", 404, "no declared node 'x'"),
        ("run/?before=checkout:gone", 404, "it may be deleted"),
        ("run/?state=failed", 422, "State: Select a valid choice"),
        ("run/?tag=1041", 422, "Tag: Write a tag as name=value"),
        ("run/?since=0001-01-01T00:00%2B09:00", 422, "Created since: Enter a date"),
        ("run/matching/cancel/?until=soon", 422, "Created before: Enter a date"),
        ("run/matching/wait/", 404, "No action 'wait'"),
        ("run/add/echo/", 404, "No flow or workflow 'echo'"),
        ("schedule/remind/gone/run/", 404, "no schedule 'gone'"),
    ],
)
def test_what_is_unknown_is_said(shop, operator, path, status, said):
    shop.failed()
    assert said in text_of(operator.get(ADMIN + path), status)


def test_a_store_that_is_down_gives_a_clear_page(operator):
    backend = f"db+postgresql+{POSTGRES_DRIVER}://me:hunter2@127.0.0.1:{free_port()}/shop"
    tsumugi = Tsumugi(Celery(backend=backend, set_as_current=False))
    tsumugi.define_workflow("remind")
    with override_settings(TSUMUGI_APP=tsumugi):
        pages = [
            operator.get(ADMIN + path) for path in ("run/", "run/a:b/", "schedule/", "overview/")
        ]
        for page in *pages, submit(operator, f"{RUNS}add/remind/"):
            assert "The store is unavailable" in text_of(page, 503)
            assert "hunter2" not in page.text
        tab = Tab(operator, f"{RUNS}add/remind/")
        again = tab.submit({"input": '"weft"'})
        assert '"weft"' in text_of(again, 503)
        assert hidden_of(tab.page)["_token"][0] in again.text
        assert operator.get("/api/runs").status_code == 503
        assert operator.get("/admin/").status_code == 200


def test_a_wrong_set_up_gives_a_clear_page(operator):
    with override_settings(TSUMUGI_APP=Tsumugi(Celery(set_as_current=False))):
        assert "has no result backend" in text_of(operator.get(RUNS), 503)


def test_a_wait_is_told_in_the_zone_of_the_page_and_names_stay_as_they_are(shop, operator):
    name = "it's 2026-01-01 00:00:00 UTC"

    @shop.rig.workflow
    def patient(i, step):
        step.wait_for_event(name, timeout=3600)

    run = patient.start()
    shop.settle()
    for path in "", f"{run.id}/", f"{run.id}/node/main/":
        with override_settings(TIME_ZONE="Asia/Tokyo"):
            text = text_of(operator.get(RUNS + path))
        assert re.search(f'"{name}" or the time 2026-01-01 10:00:0. JST', text), text
