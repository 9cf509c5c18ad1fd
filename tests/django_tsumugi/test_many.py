"""Acting on all runs that match, a piece for each request."""

import pytest

from celery_tsumugi.api import backfills
from tests.django_tsumugi.shop import ADMIN, RUNS, Tab, bulk_tab, hidden_of, links_of, text_of


@pytest.fixture
def many(shop):
    """More than a piece of live runs that match, and one that does not."""
    shop.remind.start(id="other")
    return [shop.remind.start(tags={"batch": 7}) for _ in range(130)]


def all_that_match(client, action, query):
    links = links_of(client.get(RUNS + query))
    return Tab(client, next(link for link in links if f"/matching/{action}/" in link))


def states(runs):
    return [run.status(detail="none").state for run in runs]


def test_it_counts_first_and_goes_in_pieces_over_only_what_it_counted(shop, operator, many):
    tab = all_that_match(operator, "cancel", "?tag=batch%3D7")
    assert "130 runs match" in text_of(tab.page)
    shop.rig.clock.now += 1
    late = shop.remind.start(tags={"batch": 7})
    tab = tab.refused({})
    assert 0 < states(many).count("CANCELLED") <= 100
    while "tally" in hidden_of(tab.page):
        tab = tab.refused({})
    assert "Finished. Cancelled 130 of 130." in text_of(tab.page)
    assert set(states(many)) == {"CANCELLED"}
    assert states([late, shop.tsumugi.run("remind:other")]) == ["RUNNING"] * 2
    assert 'operator Cancelled (tags: {"batch": "7"})' in text_of(operator.get(f"{ADMIN}action/"))


def test_each_action_counts_only_what_it_can_take(shop, operator, api):
    shop.failed("a"), shop.waiting(), shop.failed("b")
    assert "1 run matches" in text_of(all_that_match(operator, "cancel", "").page)
    assert api("POST", "bulk/count", {"action": "cancel"})["count"] == 1
    assert "Deleted 2 of 2." in text_of(all_that_match(operator, "delete", "").submit())
    assert [run.id for run in shop.tsumugi.runs()] == ["approved:waiting"]


def test_a_refusal_is_shown(shop, operator):
    shop.waiting()
    text = text_of(Tab(operator, f"{RUNS}matching/delete/?state=RUNNING").submit())
    assert "Deleted 0 of 1, and 1 refused" in text
    assert "Run 'approved:waiting' is RUNNING" in text


def test_a_piece_that_is_posted_again_resumes_nothing_twice(shop, operator):
    run, _ = shop.failed(), shop.waiting()
    tab = all_that_match(operator, "resume", "")
    assert "1 run matches" in text_of(tab.page)
    for _ in range(2):
        tab.submit()
        shop.settle()
    assert run.status().resumes == 1


def test_a_count_serves_for_no_other_action_or_filter(shop, operator):
    shop.failed()
    counted = hidden_of(all_that_match(operator, "resume", "?flow=checkout").page)
    for path in "delete/?flow=checkout", "resume/":
        assert "out of date" in text_of(operator.post(f"{RUNS}matching/{path}", counted), 409)


def test_rest_finds_counts_and_acts(shop, api, many):
    assert len(api("GET", "runs?tag=batch%3D7&waiting=false&limit=500")["runs"]) == 130
    assert [run["id"] for run in api("GET", "runs?search=othe")["runs"]] == ["remind:other"]
    assert api("GET", "runs?tag=7", status=422)["problems"][0]["field"] == "tag"
    assert api("GET", "runs?until=2026-01-01T00:00:00Z")["runs"] == []
    body = {"tag": ["batch=7"]}
    assert api("POST", "bulk/cancel", body, 422)["problems"][0]["field"] == "as_of"
    count = api("POST", "bulk/count", body)
    assert (count["count"], count["next"]) == (130, None)
    api("POST", "bulk/cancel", {"tags": {"batch": 7}, "as_of": count["as_of"]}, 422)
    done, body = [], body | {"as_of": count["as_of"]}
    while body.get("cursor", True):
        piece = api("POST", "bulk/cancel", body)
        done, body = done + piece["done"], body | {"cursor": piece["next"]}
    assert sorted(done) == sorted(run.id for run in many)
    assert api("GET", "actions")[0]["name"] == "cancel"


def test_the_choice_to_terminate_holds_for_every_piece(shop, operator, many):
    tab = all_that_match(operator, "cancel", "?tag=batch%3D7")
    tab = tab.refused({"grace": "2", "terminate": "on"})
    assert "clear the grace" in text_of(tab.page)
    assert set(states(many)) == {"RUNNING"}
    tab = tab.refused({"terminate": "on"})
    while "tally" in hidden_of(tab.page):
        tab = tab.refused({})
    assert "Terminated 130 of 130." in text_of(tab.page)
    assert all(run.status().actions[-1].details["terminate"] for run in many)


def test_the_selected_can_be_terminated(shop, operator):
    run = shop.remind.start()
    shop.rig.claim()
    tab = bulk_tab(operator, "cancel", [run.id]).refused({"grace": "soon"})
    assert "Enter a number" in text_of(tab.page)
    assert "Terminated 1 of 1." in text_of(tab.submit({"terminate": "on"}, follow=True))
    assert run.status().state == "CANCELLED"


def test_what_filters_nothing_is_not_taken_for_a_filter(shop, operator, api):
    delete = f"{RUNS}matching/delete/"
    assert "this is every finished run" in text_of(operator.get(f"{delete}?q=+"))
    assert "o filter 'search'" in text_of(operator.get(f"{delete}?search=1041"), 422)
    assert api("GET", "runs?tags=order%3D1041", status=422)["problems"][0]["field"] == "tags"
    assert api("POST", "bulk/count", {"cursor": "x"}, 404)["problems"][0]["field"] == "cursor"


def test_a_long_backfill_goes_in_pieces(shop, operator, api, monkeypatch):
    monkeypatch.setattr(backfills, "_PIECE", 2)
    shop.remind.upsert_schedule("daily", cron="@daily", tz="UTC")
    days = {"start": "2025-12-01 00:00", "end": "2025-12-05 00:00"}
    first = Tab(operator, f"{ADMIN}schedule/remind/daily/backfill/").submit(days)
    tab = Tab(operator, first.url)
    assert len(shop.tsumugi.runs()) == 2
    while "tally" in hidden_of(tab.page):
        tab = tab.refused({})
    assert "Finished. Backfilled 5 runs." in text_of(tab.page)
    assert text_of(operator.get(f"{ADMIN}action/")).count("operator Backfilled") == 1

    body = {"start": "2025-12-05T00:00:00Z", "end": "2025-12-07T00:00:00Z"}
    first = api("POST", "schedules/remind/daily/backfill", body)
    rest = api("POST", "schedules/remind/daily/backfill", body | {"cursor": first["next"]})
    assert (len(first["started"]), len(rest["started"]), rest["next"]) == (1, 1, None)
