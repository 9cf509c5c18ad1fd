"""An action applies only to the state that its page showed, and once."""

import time
from datetime import timedelta

import pytest
from django.db import connection
from django.utils import timezone

from celery_tsumugi import StoreUnavailableError
from tests.django_tsumugi.shop import ADMIN, RUNS, Tab, links_of, submit, text_of
from tests.support.races import during_commit

AGAIN = "This form had already been submitted"


@pytest.fixture
def brief(shop):
    """A flow whose runs are deleted as they end."""

    @shop.rig.flow(keep=0)
    def brief(f):
        f.node("charge", shop.rig.echo)

    brief.upsert_schedule("daily", cron="@daily")
    return brief


def offer(client, url, action):
    return next(link for link in links_of(client.get(url)) if f"/{action}/" in link)


def charged(shop):
    shop.broken = False
    run = shop.checkout.start({"customer": "Ann"})
    shop.settle()
    return run


STARTS = [
    ("run/add/brief/", {}),
    ("run/add/brief/", {"_id": "7"}),
    ("schedule/brief/daily/run/", {}),
]


@pytest.mark.parametrize(("path", "form"), STARTS)
def test_a_start_that_is_posted_again_leads_to_the_first_run(
    shop, brief, operator, log, path, form
):
    tab = Tab(operator, ADMIN + path)
    first, second = tab.submit(form), tab.submit(form)
    [run] = shop.tsumugi.runs()
    assert first.url == second.url == f"{RUNS}{run.id}/"
    assert AGAIN in text_of(operator.get(second.url))
    shop.settle()
    assert shop.tsumugi.runs() == []
    assert tab.submit(form).url == first.url
    shop.settle()
    assert (len(shop.rig.calls), len(log())) == (1, 1)
    submit(operator, ADMIN + path, form)
    shop.settle()
    assert (len(shop.rig.calls), len(log())) == (2, 2)


def test_an_old_form_with_other_input_starts_another_run(shop, operator):
    tab = Tab(operator, f"{RUNS}add/checkout/")
    for customer in "Ann", "Bo":
        tab.submit({"customer": customer})
    assert [run.input.customer for run in shop.tsumugi.runs()] == ["Bo", "Ann"]
    tab.submit({"customer": "Cy", "_id": "7"})
    assert "already exists" in text_of(tab.submit({"customer": "Di", "_id": "7"}))


@pytest.mark.parametrize(("path", "form"), STARTS[::2])
def test_a_start_that_an_outage_left_in_doubt_can_be_posted_again(
    shop, brief, operator, log, monkeypatch, path, form
):
    tab, transact, down = Tab(operator, ADMIN + path), shop.rig.store.transact, []

    def lose_the_reply(transaction):
        if not down:
            reply = transact(transaction)
            if not (transaction.writes and reply.committed):
                return reply
            down.append(True)
        raise StoreUnavailableError("no answer")

    with monkeypatch.context() as patch:
        patch.setattr(shop.rig.store, "transact", lose_the_reply)
        assert tab.submit(form).status_code == 503
    again = tab.submit(form)
    [run] = shop.tsumugi.runs()
    assert (again.url, len(log())) == (f"{RUNS}{run.id}/", 1)


def test_a_repeat_does_not_act_while_the_first_request_hangs(shop, operator, monkeypatch):
    monkeypatch.setattr("django_tsumugi.pages.once._MAX_WAIT", timedelta(seconds=0.1))
    tab = Tab(operator, f"{RUNS}add/remind/")
    second = during_commit(shop.rig, tab.submit)
    tab.submit()
    assert "that request has not ended" in text_of(second[0])
    assert len(shop.tsumugi.runs()) == 1


def test_a_form_expires_before_its_row_is_deleted(shop, operator, monkeypatch):
    from django_tsumugi.models import Submission

    then = time.time() - 7.1 * 86400
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: then)
        tab = Tab(operator, f"{RUNS}add/remind/")
        tab.submit()
    Submission.objects.update(received_at=timezone.now() - timedelta(days=9))
    for refused in operator.post(tab.url), (fresh := tab.refused({})).page:
        assert "out of date" in text_of(refused)
    assert len(shop.tsumugi.runs()) == 1
    fresh.submit()
    assert (len(shop.tsumugi.runs()), Submission.objects.count()) == (2, 1)


def test_a_missing_table_names_the_cure(shop, operator):
    connection.cursor().execute("DROP TABLE django_tsumugi_submission")
    assert "manage.py migrate" in text_of(submit(operator, f"{RUNS}add/remind/"), 503)
    assert shop.tsumugi.runs() == []


def test_a_redo_charges_once_from_any_old_page(shop, operator, log):
    run = charged(shop)
    link = offer(operator, f"{RUNS}{run.id}/node/charge/", "resume")
    tab, other = Tab(operator, link), Tab(operator, f"{RUNS}{run.id}/resume/")
    tab.submit({"from_node": "charge"})
    shop.settle()
    for said, repeat in [
        (AGAIN, lambda: tab.submit({"from_node": "charge"}, follow=True)),
        ("has been resumed since", lambda: tab.submit({"from_node": "labels"}, follow=True)),
        ("has been resumed since", lambda: other.submit({"from_node": "charge"}, follow=True)),
        ("has changed since", lambda: operator.get(link, follow=True)),
    ]:
        page = repeat()
        shop.settle()
        assert said in text_of(page)
        assert page.redirect_chain == [(f"{RUNS}{run.id}/", 302)]
    assert (run.node("charge").attempts, run.status().resumes, len(log())) == (2, 1, 1)


def test_a_refused_form_keeps_the_revision_that_it_was_shown_for(shop, operator):
    run = charged(shop)
    tab = Tab(operator, f"{RUNS}{run.id}/resume/")
    run.resume("ship")
    shop.settle()
    tab.refused({"_token": "expired"}).submit({"from_node": "charge"})
    assert run.status().resumes == 1


def test_a_rival_between_the_check_and_the_commit_wins_alone(shop, operator, log):
    run = charged(shop)
    tab = Tab(operator, f"{RUNS}{run.id}/resume/")
    during_commit(shop.rig, lambda: (run.resume("charge"), shop.settle()))
    assert "has been resumed" in text_of(tab.submit({"from_node": "charge"}, follow=True))
    assert (run.status().resumes, log()) == (1, [])


@pytest.mark.parametrize(("action", "form"), [("cancel", {}), ("send", {"name": "approval"})])
def test_an_old_page_leaves_a_resumed_run_and_a_later_run_alone(shop, operator, log, action, form):
    run = shop.checkout.start({"customer": "Ann"})
    tab = Tab(operator, offer(operator, f"{RUNS}{run.id}/", action))
    shop.settle()
    run.resume()
    assert "has been resumed since" in text_of(tab.submit(form, follow=True))

    run = shop.waiting()
    tab = Tab(operator, offer(operator, f"{RUNS}{run.id}/", action))
    run.cancel()
    shop.rig.pass_time(shop.tsumugi.settings.keep_finished + 10)
    later = shop.waiting()
    assert "is a new run" in text_of(tab.submit(form, follow=True))
    assert (later.node("approval").state, log()) == ("WAITING", [])


def test_bulk_passes_over_what_has_changed_since_the_list_was_shown(shop, operator, log):
    runs = shop.failed("a"), shop.failed("b")
    listed = Tab(operator, f"{RUNS}bulk/", operator.get(RUNS))
    runs[0].resume()
    shop.settle()
    tab = listed.refused({"action": "resume", "run": [run.id for run in runs]})
    said = text_of(tab.submit(follow=True))
    assert "Run 'checkout:a' has been resumed since" in said
    assert "Resumed 1 of 2" in said
    shop.settle()
    assert AGAIN in text_of(tab.submit(follow=True))
    assert ([run.status().resumes for run in runs], len(log())) == ([1, 1], 1)


def test_an_old_unpause_does_not_end_a_later_pause(shop, operator, log):
    def tab(action):
        links = links_of(operator.get(f"{ADMIN}limit/"))
        return Tab(operator, next(link for link in links if f"charge/{action}/" in link))

    pause, other_pause = tab("pause"), tab("pause")
    pause.submit()
    assert "is already paused" in text_of(other_pause.submit(follow=True))
    unpause, other_unpause = tab("unpause"), tab("unpause")
    unpause.submit()
    assert AGAIN in text_of(pause.submit(follow=True))
    assert shop.tsumugi.paused() == []
    tab("pause").submit()
    assert "has changed since" in text_of(other_unpause.submit(follow=True))
    assert shop.tsumugi.paused() == ["charge"]
    assert [entry[2] for entry in log()] == ["Paused", "Unpaused", "Paused"]
    unpause = tab("unpause")
    during_commit(shop.rig, lambda: (shop.tsumugi.unpause("charge"), shop.tsumugi.pause("charge")))
    assert "has changed since" in text_of(unpause.submit(follow=True))
    assert (shop.tsumugi.paused(), len(log())) == (["charge"], 3)


def test_rest_takes_a_revision_and_a_suffix(shop, brief, api):
    run = charged(shop)
    seen = {"if_revision": api("GET", f"runs/{run.id}")["revision"]}
    api("POST", f"runs/{run.id}/resume", {"from_node": "charge", **seen})
    for action in "resume", "cancel", "events/note":
        assert "has been resumed" in api("POST", f"runs/{run.id}/{action}", seen, 409)["detail"]
    for status in 201, 200:
        started = api("POST", "schedules/brief/daily/run", {"suffix": 7}, status)
        assert started["id"] == "brief:daily-7"


def test_rest_reports_a_start_whose_run_is_already_gone(shop, brief, api, monkeypatch):
    start = brief.start
    monkeypatch.setattr(brief, "start", lambda *a, **k: (start(*a, **k), shop.settle())[0])
    reply = api("POST", "runs", {"flow": "brief", "id": 1}, 201)
    assert reply == {"id": "brief:1", "state": None, "created": True}
