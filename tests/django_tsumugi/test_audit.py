"""Every action is kept with who took it, and shown with the run that it was taken on."""

from django.test import override_settings

from tests.django_tsumugi.shop import ADMIN, RUNS, TOKEN, submit, text_of


def test_a_run_does_not_show_the_actions_on_an_earlier_run_of_its_id(shop, operator):
    run = shop.failed()
    submit(operator, f"{RUNS}{run.id}/resume/")
    shop.settle()
    assert "operator Resumed" in text_of(operator.get(f"{RUNS}{run.id}/"))
    submit(operator, f"{RUNS}{run.id}/delete/")
    shop.settle()
    assert shop.failed().created
    assert "operator Resumed" not in text_of(operator.get(f"{RUNS}{run.id}/"))
    assert f"operator Deleted {run.id}" in text_of(operator.get(f"{ADMIN}action/"))


def test_a_token_is_known_by_its_name_or_by_a_digest(shop, operator, api):
    run = shop.waiting()
    with override_settings(TSUMUGI_API_TOKENS={"ci": "another", "billing": TOKEN}):
        api("POST", f"runs/{run.id}/events/go", {"value": "hunter2"})
    api("POST", f"runs/{run.id}/cancel")
    sent, cancelled = api("GET", f"runs/{run.id}")["actions"]
    assert (sent["by"], sent["details"]) == ("token billing", {"event": "go"})
    assert cancelled["by"].removeprefix("token ") not in TOKEN
    text = text_of(operator.get(f"{RUNS}{run.id}/"))
    assert f"{cancelled['by']} Cancelled" in text
    assert "token billing Sent (event: go)" in text
