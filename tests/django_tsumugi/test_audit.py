"""Every action is recorded with who took it, and shown with the run that it was taken on."""

from django.db import connection
from django.test import override_settings

from tests.django_tsumugi.shop import ADMIN, RUNS, TOKEN, submit, text_of


def test_a_run_does_not_show_the_actions_on_an_earlier_run_of_its_id(shop, operator):
    run = shop.failed()
    submit(operator, f"{RUNS}{run.id}/resume/")
    shop.settle()
    assert "operator Resumed" in text_of(operator.get(f"{RUNS}{run.id}/"))
    shop.rig.pass_time(shop.tsumugi.settings.keep_failed + 60)
    assert shop.failed().created
    assert "operator Resumed" not in text_of(operator.get(f"{RUNS}{run.id}/"))
    assert f"operator Resumed {run.id}" in text_of(operator.get(f"{ADMIN}action/"))


def test_a_token_is_known_by_its_name_or_by_a_digest(shop, operator, api, log):
    run = shop.waiting()
    with override_settings(TSUMUGI_API_TOKENS={"ci": "another", "billing": TOKEN}):
        api("POST", f"runs/{run.id}/events/a%00b", {"value": "hunter2"})
    api("POST", f"runs/{run.id}/cancel")
    sent, cancelled = log()
    assert sent == ("token billing", run.id, r"Sent the event a\0b")
    assert cancelled[0].removeprefix("token ") not in TOKEN
    assert f"{cancelled[0]} Cancelled" in text_of(operator.get(f"{RUNS}{run.id}/"))


def test_a_call_that_changes_nothing_is_not_recorded(shop, api, log):
    for status in 201, 200:
        api("POST", "runs", {"flow": "remind", "id": 1}, status)
    api("POST", "runs/remind:1/resume", status=409)
    assert [entry[1:] for entry in log()] == [("remind:1", "Started")]


def test_an_action_that_cannot_be_recorded_is_still_reported_as_taken(shop, api, caplog):
    connection.cursor().execute("DROP TABLE django_tsumugi_action")
    api("POST", "runs", {"flow": "remind", "id": 1}, 201)
    assert "Started: remind:1, by token" in caplog.text
