"""Putting a run right: the list of what will run, marking as done, and a corrected input."""

import re

import pytest
from pydantic import BaseModel, Field, SecretStr

from celery_tsumugi import Args, FlowBuilder
from tests.django_tsumugi.shop import RUNS, Tab, errors_of, links_of, submit, text_of


def plan_of(page):
    return dict(re.findall(r'<th scope="row" class="long">(.*?)</th>.*?<td>(.*?)</td>', page.text))


def offer(client, url, action):
    return next(link for link in links_of(client.get(url)) if f"/{action}/" in link)


def test_the_resume_page_lists_what_will_run(shop, operator, api):
    run = shop.failed()
    url = f"{RUNS}{run.id}/resume/"
    assert plan_of(operator.get(url)).keys() == {"charge", "ship"}
    tab = Tab(operator, f"{url}?from_node=labels")
    planned = api("POST", f"runs/{run.id}/preview-resume", {"from_node": "labels"})
    assert plan_of(tab.page) == {node["id"]: node["description"] for node in planned}
    assert "labels" in plan_of(tab.page)
    assert run.status().resumes == 0
    tab.submit()
    assert run.status().actions[-1].details == {"from_node": "labels"}


def test_a_resume_that_cannot_be_done_says_so_before_it_is_tried(shop, operator):
    page = operator.get(f"{RUNS}{shop.waiting().id}/resume/")
    assert "only a FAILED run can be resumed" in text_of(page)
    assert 'value="Resume" disabled' in page.text


class Receipt(BaseModel):
    number: int


class Payment(BaseModel):
    amount: int = Field(alias="Amount", le=100)
    note: str | None = "usual"
    card: SecretStr


@pytest.fixture
def pay(shop):
    @shop.rig.performer
    def collect(amount, card) -> Receipt:
        if amount < 0:
            raise ValueError("a negative amount")
        return Receipt(number=amount + len(card.get_secret_value()))

    @shop.rig.flow
    def pay(f: FlowBuilder[Payment]):
        return f.node("collect", collect, input=lambda i, d: Args(i.amount, i.card))

    run = pay.start({"Amount": -1, "card": "hunter2"})
    shop.settle()
    return run


def test_a_node_is_marked_as_done_with_a_result_of_its_type(shop, operator, pay):
    url = f"{RUNS}{pay.id}/node/collect/"
    tab = Tab(operator, offer(operator, url, "complete"))
    assert "marked as completed" in plan_of(tab.page)["collect"]
    tab = tab.refused({"value": '{"number": "many"}'})
    assert errors_of(tab.page)["value"].startswith("number: ")
    assert '{"number": "many"}' in text_of(tab.page)
    tab.submit({"value": '{"number": 17}'})
    shop.settle()
    assert pay.wait(0) == Receipt(number=17)
    assert "It was marked as done" in text_of(operator.get(url))


def test_a_subflows_node_is_marked_through_its_root_run(shop, operator):
    run = shop.waiting()
    run.send("approval", {"customer": "Bo"})
    shop.settle()
    url = offer(operator, f"{RUNS}{run.node('order').child_run_id}/node/charge/", "complete")
    assert submit(operator, url, {"value": '"by hand"'}).url == f"{RUNS}{run.id}/"
    shop.settle()
    assert run.wait(0) == "by hand"


def test_a_correction_keeps_the_fields_that_are_left_blank(shop, operator, pay):
    tab = Tab(operator, offer(operator, f"{RUNS}{pay.id}/", "correct"))
    assert "hunter" not in tab.page.text
    assert "would stay as it is" in text_of(tab.submit())
    assert errors_of(tab.submit({"Amount": "101"})).keys() == {"Amount"}
    assert "mask of a secret" in errors_of(tab.submit({"card": "**********"}))["card"]
    tab.submit({"Amount": "10", "_blank.note": "null"})
    shop.settle()
    assert (pay.wait(0), pay.status().input.note) == (Receipt(number=17), None)
    text = text_of(operator.get(f"{RUNS}{pay.id}/"))
    assert 'Before resume 1 { "amount": -1' in text
    assert "hunter" not in text


def test_rest_marks_and_corrects_and_names_the_field_that_it_refuses(shop, api, pay):
    path, good = f"runs/{pay.id}/resume", {"Amount": -2, "card": "c"}
    for body, status, field in (
        ({"complete": {"collect": {"number": "x"}}}, 422, "complete.collect.number"),
        ({"complete": {"collect": {}}, "input": good}, 422, "complete.collect.number"),
        ({"complete": {"gone": 1}}, 404, "complete"),
        ({"from_node": "gone"}, 404, "from_node"),
        ({"input": good | {"Amount": 101}}, 422, "input.Amount"),
        ({"input": None}, 422, "input"),
    ):
        assert [p["field"] for p in api("POST", path, body, status)["problems"]] == [field]
    api("POST", path, {"input": good})
    shop.settle()
    api("POST", path, {"complete": {"collect": {"number": 3}}})
    shop.settle()
    run = api("GET", f"runs/{pay.id}")
    assert (run["result"], run["input"]["amount"]) == ({"number": 3}, -2)
    assert run["earlier_inputs"][0]["input"]["card"] == "**********"


def stalled(shop, items):
    @shop.rig.task
    def take(item) -> int:
        raise AssertionError("it ran again")

    @shop.rig.flow
    def takings(f):
        if items:
            return f.fan_out("each", take, over=items, input=Args(f.item))
        return f.node("take", take, input=Args(0))

    run = takings.start()
    for _ in items or [0]:
        shop.rig.claim()
    # The worker no longer lists what it has claimed.
    shop.rig.dispatch_ids.clear()
    shop.rig.pass_time(600)
    assert run.status().state == "FAILED"
    return run


def test_a_run_that_failed_at_a_stalled_node_offers_to_mark_it(shop, operator):
    run = stalled(shop, [])
    tab = Tab(operator, offer(operator, f"{RUNS}{run.id}/", "complete"))
    assert "Other stalled" not in text_of(tab.page)
    tab.submit({"value": "5"})
    assert run.wait(0) == 5


def test_several_stalled_children_are_marked_at_once_and_none_runs_again(shop, operator):
    run = stalled(shop, [1, 2])
    assert "find it under each" in text_of(operator.get(f"{RUNS}{run.id}/"))
    tab = Tab(operator, f"{RUNS}{run.id}/node/each:0/complete/")
    assert "Other stalled nodes in this run: 1." in text_of(tab.page)
    for others in "[]", '{"each:0": 1}', '{"each:1": "x"}', '{"nope": 1}':
        assert errors_of(tab.submit({"value": "5", "others": others})).keys() == {"others"}
    tab.submit({"value": "5", "others": '{"each:1": 6}'})
    shop.settle()
    assert run.status().state == "COMPLETED"
    assert [run.node(f"each:{key}").result for key in (0, 1)] == [5, 6]
