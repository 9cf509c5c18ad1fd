from datetime import date
from decimal import Decimal
from enum import Enum

import pytest
from pydantic import BaseModel, Field, model_validator

from tests.django_tsumugi.shop import (
    ADMIN,
    RUNS,
    Address,
    Order,
    Tab,
    bulk_tab,
    errors_of,
    links_of,
    submit,
    text_of,
)


def test_start_builds_the_input_from_the_form(shop, operator, log):
    form = {"customer": "Bo", "parcels": "", "speed": '"fast"', "gift": "true", "card": "hunter2"}
    form |= {"address": '{"city": "Kobe"}', "_id": "7", "_group": "west", "_tags": "a=1\r\nb=2"}
    assert submit(operator, f"{RUNS}add/checkout/", form).url == f"{RUNS}checkout:7/"
    status = shop.tsumugi.run("checkout:7").status()
    address = Address(city="Kobe")
    expected = Order(customer="Bo", speed="fast", gift=True, card="hunter2", address=address)
    assert (status.input, status.group, status.tags) == (expected, "west", {"a": "1", "b": "2"})
    assert log() == [("operator", "checkout:7", "Started")]
    assert "already exists" in errors_of(submit(operator, f"{RUNS}add/checkout/", form))["_id"]


def test_start_shows_errors_by_field_and_never_a_secret(shop, operator, log):
    form = {"customer": "Bo", "parcels": "-1", "address": "{}", "card": "hunter2"}
    page = submit(operator, f"{RUNS}add/checkout/", form)
    assert errors_of(page) == {
        "parcels": "Input should be greater than or equal to 0",
        "address": "city: Field required",
    }
    assert "hunter2" not in page.text
    assert "default-card" not in page.text
    page = submit(operator, f"{RUNS}add/checkout/", {"address": "{", "_id": "a b"})
    assert errors_of(page).keys() == {"customer", "address", "_id"}
    assert (shop.tsumugi.runs(), log()) == ([], [])


class Size(Enum):
    SMALL = 1
    LARGE = 2


class Odd(BaseModel):
    price: Decimal
    day: date
    size: Size
    note: str | None
    tags: list[str] = ["default"]
    renamed: int = Field(0, alias="Re-Named")

    @model_validator(mode="after")
    def is_not_free(self):
        if not self.price:
            raise ValueError("nothing is free")
        return self


class Tree(BaseModel):
    branches: list["Tree"] = []


class Opaque:
    pass


ODD = {"price": "0.10", "day": "2026-02-03", "size": "2", "tags": "[]", "Re-Named": "4"}


@pytest.mark.parametrize(
    ("kind", "form", "expected"),
    [
        (None, {}, None),
        (None, {"input": '{"a": [1]}'}, {"a": [1]}),
        (int, {"input": "0"}, 0),
        (str, {"input": "null"}, "null"),
        (dict[str, int], {}, {}),
        (Address | None, {"city": "Kobe"}, Address(city="Kobe")),
        (Opaque | None, {}, None),
        (Tree, {"branches": "[{}]"}, Tree(branches=[Tree()])),
        (Odd, ODD, Odd(**ODD | {"size": 2, "note": None, "tags": []})),
    ],
)
def test_start_takes_any_type_of_input(shop, operator, kind, form, expected):
    shop.tsumugi.define_workflow("typed", input=kind)
    assert operator.get(f"{RUNS}add/typed/").status_code == 200
    assert submit(operator, f"{RUNS}add/typed/", {**form, "_id": "1"}).status_code == 302
    assert shop.tsumugi.run("typed:1").status().input == expected


def test_start_shows_errors_that_belong_to_no_field(shop, operator):
    shop.tsumugi.define_workflow("typed", input=Odd)
    assert "nothing is free" in text_of(submit(operator, f"{RUNS}add/typed/", ODD | {"price": "0"}))


def test_resume_and_resume_from_a_node(shop, operator, log):
    run = shop.failed()
    shop.broken = False
    for form, attempts in ({}, 3), ({"from_node": "charge"}, 4):
        submit(operator, f"{RUNS}{run.id}/resume/", form)
        shop.settle()
        assert (run.status().state, run.node("charge").attempts) == ("COMPLETED", attempts)
    assert [entry[2] for entry in log()] == ["Resumed", "Resumed from charge"]
    assert "operator Resumed (from node: charge)" in text_of(operator.get(f"{RUNS}{run.id}/"))
    offer = next(u for u in links_of(operator.get(f"{RUNS}{run.id}/node/ship/")) if "resume" in u)
    assert '<option value="ship" selected>' in operator.get(offer).text


def test_an_action_in_the_wrong_state_is_refused_and_not_logged(shop, operator, log):
    page = submit(operator, f"{RUNS}{shop.failed().id}/cancel/")
    assert "only a live run can be cancelled" in text_of(page)
    assert log() == []


def test_cancel_with_a_grace_and_the_log_entry_leads_back(shop, operator):
    run = shop.remind.start(id="a_3A")
    shop.rig.claim()
    submit(operator, f"{RUNS}{run.id}/cancel/", {"grace": "2"})
    shop.settle()
    assert run.status().state == "CANCELLED"
    recent = next(link for link in links_of(operator.get("/admin/")) if link.endswith("/change/"))
    assert operator.get(recent).url == f"{RUNS}{run.id}/"


def test_terminate_takes_no_grace_and_is_logged(shop, operator, log):
    run = shop.remind.start()
    shop.rig.claim()
    page = f"{RUNS}{run.id}/cancel/"
    refused = submit(operator, page, {"grace": "2", "terminate": "on"})
    assert ("clear the grace" in refused.content.decode(), run.status().state) == (True, "RUNNING")
    submit(operator, page, {"terminate": "on"})
    status = run.status()
    assert (status.state, status.actions[-1].details) == ("CANCELLED", {"terminate": True})
    assert log() == [("operator", run.id, "Terminated")]


def test_send(shop, operator, log):
    run = shop.remind.start()
    submit(operator, f"{RUNS}{run.id}/send/", {"name": "reply/1", "value": "[]"})
    shop.settle()
    assert run.wait(0) == []
    assert log() == [("operator", run.id, "Sent the event reply/1")]


def test_an_event_for_a_run_that_has_changed_comes_back_as_it_was_typed(shop, operator):
    run = shop.failed()
    tab = Tab(operator, f"{RUNS}{run.id}/send/")
    run.resume()
    tab = tab.refused({"name": "go", "value": '"weft"'})
    assert "has been resumed since you saw it" in text_of(tab.page)
    assert '"weft"' in text_of(tab.page)
    assert tab.submit({"name": "go", "value": '"weft"'}).status_code == 302


def test_the_event_form_offers_what_is_awaited_and_questions_anything_else(shop, operator, api):
    run = shop.waiting()
    assert api("GET", f"runs/{run.id}/awaited")["events"] == ["approval"]
    tab = Tab(operator, f"{RUNS}{run.id}/send/")
    assert '<option value="approval">' in tab.page.text
    assert 'name="name" value="approval"' in tab.page.text
    tab = tab.refused({"name": "aproval"})
    assert "does not wait for this" in errors_of(tab.page)["name"]
    assert run.status().actions == []
    assert tab.submit({"name": "aproval", "anyway": "on"}).status_code == 302


def test_a_delete_acts_once_and_only_on_the_run_that_was_seen(shop, operator, log):
    url = f"{RUNS}{shop.failed().id}/delete/"
    tab, old = Tab(operator, url), Tab(operator, url)
    assert [tab.submit().url for _ in range(2)] == [RUNS] * 2
    shop.settle()
    later = shop.failed()
    assert "is a new run" in text_of(old.submit(follow=True))
    assert (later.status().state, len(log())) == ("FAILED", 1)


def test_a_schedule_is_paused_and_backfilled_in_its_own_zone(shop, operator, api):
    shop.remind.upsert_schedule("daily", cron="0 9 * * *", tz="Asia/Tokyo")
    url = f"{ADMIN}schedule/remind/daily/"
    assert "PAUSED" in text_of(submit(operator, f"{url}pause/", follow=True))
    assert "already paused" in text_of(submit(operator, f"{url}pause/", follow=True))
    assert api("POST", "schedules/remind/daily/unpause")["is_paused"] is False
    days = {"start": "2025-12-29 09:00", "end": "2025-12-30 09:00"}
    assert errors_of(submit(operator, f"{url}backfill/", days | {"end": "2025-01-01"})).keys() == {
        "end"
    }
    assert "Backfilled 2 runs" in text_of(submit(operator, f"{url}backfill/", days, follow=True))
    days = {"start": "2025-12-29T00:00:00Z", "end": "2025-12-31T00:00:00Z"}
    assert len(api("POST", "schedules/remind/daily/backfill", days)["started"]) == 1
    assert [run.scheduled_for.day for run in shop.tsumugi.runs()] == [31, 30, 29]


def test_post(shop, operator, log):
    @shop.rig.workflow
    def chat(first, step):
        line = step.receive("line", "say").value
        return [first, line] if first else step.restart(line)

    run = chat.start()
    for line in '"warp"', '"weft"':
        assert any("/post/" in link for link in links_of(operator.get(f"{RUNS}{run.id}/")))
        submit(operator, f"{RUNS}{run.id}/post/", {"topic": "say", "value": line})
        shop.settle()
    assert run.wait(0) == ["warp", "weft"]
    assert "<dt>Restarts</dt><dd>1<" in operator.get(f"{RUNS}{run.id}/").content.decode()
    assert log() == [("operator", run.id, "Posted a message of say")] * 2


@pytest.mark.parametrize(
    ("action", "states"),
    [("cancel", ["FAILED", "CANCELLED"]), ("resume", ["COMPLETED", "RUNNING"])],
)
def test_bulk_asks_first_and_passes_over_runs_that_it_cannot_change(
    shop, operator, log, action, states
):
    runs = shop.failed(), shop.waiting()
    shop.broken = False
    tab = bulk_tab(operator, action, ["checkout:gone", *(run.id for run in runs)], "?flow=checkout")
    assert "checkout:failed approved:waiting" in text_of(tab.page)
    assert log() == []
    page = tab.submit(follow=True)
    shop.settle()
    assert [run.status().state for run in runs] == states
    assert page.redirect_chain == [(f"{RUNS}?flow=checkout", 302)]
    assert "1 of 3." in text_of(page)
    assert len(log()) == 1


def test_bulk_knows_only_its_own_actions(shop, operator):
    form = {"action": "wait", "run": shop.waiting().id, "confirmed": "yes"}
    assert "Choose an action" in text_of(operator.post(f"{RUNS}bulk/", form, follow=True))


def test_run_now(shop, operator):
    shop.remind.upsert_schedule("daily", cron="@daily", input="Bo")
    reply = submit(operator, f"{ADMIN}schedule/remind/daily/run/")
    [status] = shop.tsumugi.runs()
    assert (reply.url, status.input) == (f"{RUNS}{status.id}/", "Bo")


def test_pause_and_unpause(shop, operator, log):
    page = submit(operator, f"{ADMIN}limit/charge/pause/", follow=True)
    assert "charge PAUSED Unpause" in text_of(page)
    assert shop.tsumugi.paused() == ["charge"]
    submit(operator, f"{ADMIN}limit/charge/unpause/")
    assert shop.tsumugi.paused() == []
    assert log() == [("operator", "charge", "Paused"), ("operator", "charge", "Unpaused")]
