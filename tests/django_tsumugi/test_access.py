import django
import pytest
from django.test import Client, modify_settings, override_settings
from django.urls import get_resolver, resolve

from tests.django_tsumugi.shop import ADMIN, RUNS, TOKEN, Tab, bulk_tab, links_of

ALLOWED = {
    "view": {"viewer", "fixer", "operator"},
    "add": {"starter", "operator"},
    "change": {"fixer", "operator"},
    "both": {"operator"},
}
PEOPLE = ["anonymous", "staff", "viewer", "starter", "fixer", "operator"]
# The permission, the path and, for an action, a form that it accepts.
PAGES = [
    ("view", "run/", None),
    ("view", "run/checkout:failed/", None),
    ("view", "run/checkout_3Afailed/change/", None),
    ("view", "run/checkout:failed/node/labels:0/", None),
    ("view", "flow/", None),
    ("view", "flow/checkout/", None),
    ("view", "schedule/", None),
    ("view", "limit/", None),
    ("view", "action/", None),
    ("view", "overview/", None),
    ("add", "schedule/remind/daily/backfill/", {"start": "2025-12-30", "end": "2025-12-30"}),
    ("change", "schedule/remind/daily/pause/", {}),
    ("change", "schedule/remind/paused/unpause/", {}),
    ("change", "run/checkout:failed/correct/", {"customer": "Bo"}),
    ("change", "run/checkout:failed/node/charge/complete/", {}),
    ("change", "run/checkout:failed/delete/", {}),
    ("change", "run/matching/resume/", {}),
    ("add", "run/add/", None),
    ("add", "run/add/checkout/", {"customer": "Bo"}),
    ("add", "schedule/remind/daily/run/", {}),
    ("change", "run/checkout:failed/resume/", {}),
    ("change", "run/approved:waiting/send/", {"name": "approval"}),
    ("change", "run/approved:waiting/post/", {"topic": "other"}),
    ("change", "run/approved:waiting/cancel/", {}),
    ("change", "run/bulk/", {"action": "resume", "run": "checkout:failed", "confirmed": "yes"}),
    ("change", "limit/label/pause/", {}),
    ("change", "limit/charge/unpause/", {}),
]
LATER = {"as_of": "2027-01-01T00:00:00Z"}
ROUTES = [
    ("view", "openapi.json", None),
    ("view", "flows", None),
    ("view", "runs", None),
    ("view", "runs/checkout:failed", None),
    ("view", "runs/checkout:failed/nodes", None),
    ("view", "runs/checkout:failed/nodes/labels:0", None),
    ("view", "runs/checkout:failed/awaited", None),
    ("view", "overview", None),
    ("view", "actions", None),
    ("view", "bulk/count", {}),
    ("change", "bulk/cancel", LATER),
    ("change", "bulk/resume", LATER),
    ("change", "bulk/delete", LATER),
    ("change", "runs/checkout:failed/preview-resume", {}),
    ("change", "DELETE runs/checkout:failed", {}),
    ("change", "schedules/remind/daily/pause", {}),
    ("change", "schedules/remind/paused/unpause", {}),
    (
        "add",
        "schedules/remind/daily/backfill",
        dict.fromkeys(("start", "end"), "2025-12-30T00:00Z"),
    ),
    ("view", "schedules", None),
    ("both", "PUT schedules/remind/daily", {"cron": "@hourly"}),
    ("change", "DELETE schedules/remind/daily", {}),
    ("add", "runs", {"flow": "remind"}),
    ("add", "schedules/remind/daily/run", {}),
    ("change", "runs/checkout:failed/resume", {}),
    ("change", "runs/approved:waiting/events/other", {}),
    ("change", "runs/approved:waiting/messages/other", {}),
    ("change", "runs/approved:waiting/cancel", {}),
]
OF_NO_RUN = [
    f"runs/a/{kind}/{name}" for kind in ("events", "messages") for name in ("b:c", "b:c/d")
]


@pytest.fixture
def writes(shop):
    """Gives the number of writes to the store since it was last called."""
    shop.failed(), shop.waiting()
    shop.remind.upsert_schedule("daily", cron="@daily")
    shop.remind.upsert_schedule("paused", cron="@daily")
    shop.remind.pause_schedule("paused")
    shop.tsumugi.pause("charge")

    def count():
        calls, shop.rig.store.calls = shop.rig.store.calls, []
        return sum(call.writes for call in calls)

    count()
    return count


@pytest.fixture
def actors(shop):
    """Gives the names that the store has for any action."""

    def names():
        of_runs = (action for run in shop.tsumugi.runs() for action in run.actions)
        return {action.by for action in (*of_runs, *shop.tsumugi.actions())}

    return names


def changes(verb, path):
    return verb != "view" and "preview" not in path


def call(client, path, body, **options):
    if body is None:
        return client.get(f"/api/{path}", **options)
    method, _, path = path.rpartition(" ")
    send = getattr(client, method.lower() or "post")
    return send(f"/api/{path}", body, "application/json", **options)


def test_the_tables_above_cover_every_route(shop):
    def names(resolver):
        for each in resolver.url_patterns:
            yield from names(each) if hasattr(each, "url_patterns") else [each.name or ""]

    admin, api = get_resolver().url_patterns
    pages = {name for name in names(admin) if name.startswith("django_tsumugi")}
    assert {resolve(ADMIN + path).url_name for _, path, _ in PAGES} == pages
    routes = {f"api/{each.pattern}" for each in api.url_patterns if each.name != "api-root"}
    paths = [*(path.split()[-1] for _, path, _ in ROUTES), *OF_NO_RUN]
    assert {resolve(f"/api/{path}").route for path in paths} == routes


@pytest.mark.parametrize("path", OF_NO_RUN)
def test_a_route_that_finds_no_run_needs_its_permission_too(client_of, path):
    assert call(client_of("anonymous"), path, {}).status_code == 401


@pytest.mark.parametrize(("verb", "path", "form"), PAGES)
def test_a_page_needs_its_permission(client_of, writes, log, actors, verb, path, form):
    for name in PEOPLE:
        client = client_of(name)
        replies = [client.get(ADMIN + path)]
        if name in ALLOWED[verb]:
            assert replies[0].status_code == 200 or replies[0].url.startswith(RUNS), name
            continue
        replies.append(client.post(ADMIN + path, form))
        for reply in replies:
            if name == "anonymous":
                assert reply.url.startswith("/admin/login/")
            else:
                assert reply.status_code == 403, name
    if form is not None:
        forged = client_of("operator", enforce_csrf_checks=True).post(ADMIN + path, form)
        assert forged.status_code == 403
    assert (writes(), log()) == (0, [])
    if form is not None:
        least = client_of("starter" if verb == "add" else "fixer")
        is_bulk = path == "run/bulk/"
        tab = bulk_tab(least, form["action"], form["run"]) if is_bulk else Tab(least, ADMIN + path)
        assert tab.submit(form, follow=True).status_code == 200
        assert writes()
        assert actors() == {"starter" if verb == "add" else "fixer"}


@pytest.mark.parametrize(("verb", "path", "body"), ROUTES)
def test_a_route_needs_its_permission(client_of, writes, actors, verb, path, body):
    for name in set(PEOPLE) - ALLOWED[verb]:
        reply = call(client_of(name, enforce_csrf_checks=name == "anonymous"), path, body)
        assert reply.status_code == (401 if name == "anonymous" else 403), name
    assert writes() == 0
    least = {"view": "viewer", "add": "starter", "change": "fixer", "both": "operator"}[verb]
    assert call(client_of(least), path, body).status_code in (200, 201)
    assert list(actors()) == [least] * changes(verb, path)


@pytest.mark.parametrize(("verb", "path", "body"), ROUTES)
def test_a_token_opens_a_route_without_csrf(writes, actors, verb, path, body):
    client = Client(enforce_csrf_checks=True)
    for wrong in "Bearer", "Bearer ", f"Bearer {TOKEN[:-1]}", "Bearer é", f"Basic {TOKEN}":
        reply = call(client, path, body, headers={"Authorization": wrong})
        assert (reply.status_code, reply["WWW-Authenticate"]) == (401, "Bearer")
    reply = call(client, path, body, headers={"Authorization": f"Bearer {TOKEN}"})
    assert reply.status_code in (200, 201)
    assert [who.split()[0] for who in actors()] == ["token"] * changes(verb, path)


@pytest.mark.parametrize(("tokens", "sent"), [(None, "None"), ([""], ""), ("abc", "a"), ([], "")])
def test_missing_or_malformed_tokens_open_nothing(shop, tokens, sent):
    with override_settings(TSUMUGI_API_TOKENS=tokens):
        reply = Client().get("/api/runs", headers={"Authorization": f"Bearer {sent}"})
    assert reply.status_code == 401


@pytest.mark.skipif(django.VERSION < (5, 1), reason="the middleware came with Django 5.1")
def test_a_token_gets_past_the_login_required_middleware(shop):
    middleware = "django.contrib.auth.middleware.LoginRequiredMiddleware"
    with modify_settings(MIDDLEWARE={"append": middleware}):
        client = Client(headers={"Authorization": f"Bearer {TOKEN}"})
        assert client.get("/api/runs").status_code == 200
        assert Client().get("/api/runs").status_code == 401


def test_a_session_needs_the_csrf_token(client_of, writes):
    client = client_of("operator", enforce_csrf_checks=True)
    assert call(client, "runs", {"flow": "remind"}).status_code == 403
    assert client.post("/api/runs/approved:waiting/cancel").status_code == 403
    assert writes() == 0
    client.get(RUNS)
    headers = {"X-CSRFToken": client.cookies["csrftoken"].value}
    assert call(client, "runs", {"flow": "remind"}, headers=headers).status_code == 201
    assert client.post("/api/runs/approved:waiting/cancel", headers=headers).status_code == 200


def test_a_viewer_is_offered_only_what_a_viewer_may_open(client_of, writes):
    viewer, seen, todo = client_of("viewer"), set(), ["/admin/"]
    while todo:
        reply = viewer.get(path := todo.pop())
        assert reply.status_code == 200, path
        found = {link for link in links_of(reply) if link.startswith(ADMIN)} - seen
        seen |= found
        todo += found
    assert {f"{ADMIN}limit/", f"{RUNS}approved:waiting/node/approval/"} <= seen
    assert "django_tsumugi" not in client_of("staff").get("/admin/").text
