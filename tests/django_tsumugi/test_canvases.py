"""The pages and the REST API on the runs of canvases."""

import json
import re

import pytest
from celery import chain, chord
from celery.exceptions import Ignore

from tests.django_tsumugi.shop import ADMIN, RUNS, links_of, submit, text_of

INTERNAL = [
    *(f"celery.{name}" for name in ("map", "starmap", "chunks", "chord", "group", "chain")),
    *("tsumugi.advance", "tsumugi.errbacks"),
]


def drawn(page):
    return re.findall(r'data-node="([^"]*)"', page.text)


@pytest.fixture
def album(shop):
    """A chord of 150, in which one member has failed and one was ignored."""

    @shop.rig.task
    def resize(number):
        if number == 70 and shop.broken:
            raise ValueError("too dark")
        if number == 71 and shop.broken:
            raise Ignore
        return number

    echo = shop.rig.echo
    first = echo.si("fetched").set(link=shop.rig.boom.si("no mail"))
    run = shop.tsumugi.start(
        first | chord([resize.si(n) for n in range(150)], echo.s()), name="album", id=1
    )
    shop.settle()
    return run


def test_from_the_list_to_the_failed_member(album, operator):
    listed = operator.get(RUNS)
    assert '<option value="album">' in listed.text
    assert "main:1:70: ValueError: too dark" in text_of(operator.get(f"{RUNS}?flow=album"))

    page = operator.get(f"{RUNS}album:1/")
    assert drawn(page) == ["main:0", "main:0:link.0:0", "main:1", "main:2"]
    for words in "148/150 · 1 failed · 1 skipped", "Failed links 1", "link: boom", "Canvas album":
        assert words in text_of(page)
    for url in {link for link in links_of(page) if link.startswith(RUNS)}:
        assert operator.get(url.partition("#")[0]).status_code == 200, url

    members = text_of(operator.get(f"{RUNS}album:1/node/main:1/"))
    assert "1 failed, of 150 members" in members
    assert "main:1:70" in members
    assert "main:1:69" not in members
    member = text_of(operator.get(f"{RUNS}album:1/node/main:1:70/"))
    assert f"Task id {album.node('main:1:70').task_id}" in member
    assert "Resume from this node" not in member
    assert "Attempt 1: ignored" in text_of(operator.get(f"{RUNS}album:1/node/main:1:71/"))
    assert "no mail" in text_of(operator.get(f"{RUNS}album:1/node/main:0:link.0/"))


def test_a_task_id_leads_to_its_run(album, operator):
    task_id = album.node("main:1:3").task_id
    assert "album:1" in text_of(operator.get(f"{RUNS}?q={task_id}"))
    assert operator.get(f"{RUNS}{task_id}/").url == f"{RUNS}album:1/"
    assert "No run 'unknown'" in text_of(operator.get(f"{RUNS}unknown/"), 404)


def test_resuming_running_again_and_cancelling(shop, operator):
    @shop.rig.task
    def fragile():
        assert not shop.broken

    run = shop.tsumugi.start(shop.rig.echo.si("once") | fragile.si())
    shop.settle()
    shop.broken = False
    submit(operator, f"{RUNS}{run.id}/resume/")
    shop.settle()
    assert (run.status().state, shop.rig.calls) == ("COMPLETED", ["once"])
    assert "Run it again" in text_of(operator.get(f"{RUNS}{run.id}/"))
    submit(operator, f"{RUNS}{run.id}/resume/", {"from_node": "main"})
    assert drawn(operator.get(f"{RUNS}{run.id}/"))
    shop.rig.deliver("main:0")
    assert shop.rig.calls == ["once", "once"]
    submit(operator, f"{RUNS}{run.id}/cancel/")
    shop.settle()
    assert run.status().state == "CANCELLED"


def test_the_fold_of_a_chain_leads_to_its_steps(shop, operator):
    run = shop.tsumugi.start(chain(shop.rig.echo.si(n) for n in range(100)))
    [url] = [link for link in links_of(operator.get(f"{RUNS}{run.id}/")) if "after=" in link]
    page = operator.get(url)
    assert {"main:8", "main:15", "main:16..97"} <= set(drawn(page))
    assert "main:57" in text_of(page)


def test_a_canvas_in_a_flow(shop, operator):
    @shop.rig.flow
    def mixed(f):
        f.node("pair", shop.rig.echo.si(1) | shop.rig.echo.s())

    assert "pair canvas" in text_of(operator.get(f"{ADMIN}flow/mixed/"))
    run = mixed.start()
    shop.settle()
    assert drawn(operator.get(f"{RUNS}{run.id}/")) == ["pair:0", "pair:1"]
    assert operator.get(f"{ADMIN}limit/").status_code == 200


def test_the_rest_api(shop, album, api):
    assert [run["id"] for run in api("GET", "runs?flow=album")["runs"]] == ["album:1"]
    run = api("GET", "runs/album:1")
    assert (run["error_node"], run["failed_children"]) == ("main:1:70", 1)
    first, members, _ = api("GET", "runs/album:1/nodes?parent=main")["nodes"]
    assert first["task_id"] == album.node("main:0").task_id
    assert (members["kind"], members["task_id"], members["skipped_children"]) == ("group", None, 1)
    [link] = api("GET", "runs/album:1/nodes?parent=main:0:link.0")["nodes"]
    assert (link["id"], link["state"]) == ("main:0:link.0:0", "FAILED")
    schemas = api("GET", "openapi.json")["components"]["schemas"]
    assert schemas["Node"]["properties"].keys() == first.keys()
    assert {"chain", "group"} <= set(schemas["Kind"]["enum"])

    refusal = api("POST", "runs/album:1/resume", {"from_node": "main:1:70"}, 404)
    assert "must be a declared node" in refusal["detail"]
    shop.broken = False
    api("POST", "runs/album:1/resume", {"from_node": "main"})
    shop.settle()
    members = api("GET", "runs/album:1/nodes?parent=main")["nodes"][1]
    assert members["result"] == [*range(100), "(50 more)"]


@pytest.mark.parametrize("name", INTERNAL)
def test_tasks_that_take_signatures_cannot_be_started_by_name(shop, operator, api, name):
    assert name in shop.rig.app.tasks
    given = {"task": shop.rig.echo.s(), "it": [1]}
    api("POST", "runs", {"flow": name, "input": given}, 404)
    api("POST", f"schedules/{name}/any/run", status=404)
    assert operator.post(f"{RUNS}add/{name}/", {"input": json.dumps(given)}).status_code == 404
    assert shop.tsumugi.runs() == []


def test_a_signature_is_no_target_and_as_a_value_it_stays_data(shop, operator, api):
    data = json.loads(json.dumps(shop.rig.boom.si() | shop.rig.echo.s()))
    api("POST", "runs", {"flow": data}, 422)
    api("POST", "runs", {"flow": json.dumps(data)}, 404)
    api("POST", "runs", {"flow": "remind", "celery_options": {"link": data}}, 422)
    assert shop.tsumugi.runs() == []

    by_api = api("POST", "runs", {"flow": "remind", "input": data}, 201)["id"]
    api("POST", f"runs/{by_api}/events/reply/1", {"value": data})
    submit(operator, f"{RUNS}add/remind/", {"input": json.dumps(data), "_id": "form"})
    submit(operator, f"{RUNS}remind:form/send/", {"name": "reply/1", "value": json.dumps(data)})
    shop.settle()
    assert [(run.input, run.result) for run in shop.tsumugi.runs()] == [(data, data)] * 2
    assert shop.rig.calls == []


def test_argsrepr_hides_arguments_from_pages_and_replies(shop, operator, api):
    @shop.rig.task
    def log_in(password, key=None):
        raise PermissionError

    hidden = {"argsrepr": "(hidden)", "kwargsrepr": "{hidden}"}
    sig = log_in.si("s3cret", key="s3cret").set(**hidden)

    @shop.rig.flow
    def hiding(f):
        f.node("canvas", sig)
        f.node("task", log_in, input=lambda i, d: {"password": "s3cret"}, celery_options=hidden)
        f.node("refused", log_in, input=lambda i, d: "s3cret", celery_options=hidden)

    start = shop.tsumugi.start
    runs = [
        start(chord([sig.clone().set(link_error=sig.clone())], sig.clone())),
        start(log_in, ["s3cret", "s3cret"], celery_options=hidden),
        hiding.start(),
    ]
    for _ in "before", "after":
        for run in runs:
            shown = [operator.get(f"{RUNS}{run.id}/").text, api("GET", f"runs/{run.id}")]
            shown.append(api("GET", f"runs/{run.id}/nodes"))
            for node in run.nodes():
                shown.append(operator.get(f"{RUNS}{run.id}/node/{node.id}/").text)
                shown.append(api("GET", f"runs/{run.id}/nodes?parent={node.id}"))
            assert "(hidden)" in str(shown)
            assert "s3cret" not in str(shown)
        shop.settle()


def test_the_counts_say_that_they_hold_chains_and_groups(album, shop, operator, api):
    for url in RUNS, f"{RUNS}{album.id}/":
        assert "chains and groups count too" in text_of(operator.get(url))
    assert api("GET", f"runs/{album.id}")["has_canvas"]
    assert "chains and groups" not in text_of(operator.get(f"{RUNS}{shop.failed().id}/"))


def test_a_chord_is_found_by_its_exception_and_its_preview_names_the_tasks(album, operator, api):
    assert album.id in text_of(operator.get(f"{RUNS}?error=ChordError"))
    assert album.id in json.dumps(api("GET", "runs?error_type=ChordError"))
    page = text_of(operator.get(f"{RUNS}{album.id}/resume/"))
    assert "main:1:70 resize runs again" in page
    planned = api("POST", f"runs/{album.id}/preview-resume", {})
    assert [node["task"] for node in planned] == [None, None, "resize", "echo"]
