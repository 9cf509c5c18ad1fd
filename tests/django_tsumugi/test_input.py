"""What is typed or sent arrives unchanged or is refused, and secrets are shown nowhere."""

import json
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

import pytest
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    Secret,
    SecretBytes,
    SecretStr,
    WithJsonSchema,
    create_model,
    field_validator,
)

from celery_tsumugi import Args, FlowBuilder
from celery_tsumugi.engine.runs import schedules
from celery_tsumugi.model.records import ScheduleRecord
from tests.django_tsumugi.shop import (
    ADMIN,
    RUNS,
    Address,
    Tab,
    errors_of,
    links_of,
    submit,
    text_of,
)

START = f"{RUNS}add/typed/"
PRICE = "12345678901234567.89"


def declare(shop, **fields):
    return shop.tsumugi.define_workflow("typed", input=create_model("Typed", **fields))


def the_input(shop):
    [run] = shop.tsumugi.runs()
    return run.input


class Login(BaseModel):
    user: str = "ann"
    key: SecretStr = "hunter2"


@dataclass
class Keys:
    key: SecretStr = "hunter2"


class Pair(NamedTuple):
    key: SecretStr = "hunter2"


class Chain(BaseModel):
    rest: "Chain | None" = None
    key: SecretStr = "hunter2"


class Opaque:
    pass


@dataclass
class Undescribed:
    key: SecretStr
    other: Opaque | None = None


SECRETS = {
    "plain": (SecretStr, "hunter2"),
    "optional": (SecretStr | None, "hunter2"),
    "bytes": (SecretBytes, b"hunter2"),
    "generic": (Secret[str], "hunter2"),
    "choice": (Secret[Literal["a", "b"]], Secret("a")),
    "revealed": (Annotated[Secret[str], PlainSerializer(str)], "hunter2"),
    "described": (Annotated[SecretStr, WithJsonSchema({"type": "string"})], "hunter2"),
    "list": (list[SecretStr], ["hunter2"]),
    "dict": (dict[str, SecretStr], {"a": "hunter2"}),
    "model": (Login, Login()),
    "dataclass": (Keys, Keys()),
    "tuple": (Pair, Pair()),
    "deep": (dict[str, list[Chain]] | None, {"a": [Chain()]}),
}


@pytest.mark.parametrize("field", SECRETS.values(), ids=SECRETS)
def test_a_secret_is_not_in_the_schema_nor_in_a_refused_form(shop, operator, api, field):
    flow = declare(shop, value=field, count=(int, 5))
    tab = Tab(operator, START)
    refused = tab.submit({"value": '{"key": "hunter3"}', "count": "many"})
    shown = [flow.input_schema(), api("GET", "flows"), api("GET", "openapi.json")]
    shown += [tab.page.text, refused.text, operator.get(f"{ADMIN}flow/typed/").text]
    assert "hunter" not in json.dumps(shown)
    assert 'type="password" name="value"' in tab.page.text or "concealed" in tab.page.text
    assert 'placeholder="default: 5"' in tab.page.text


def test_a_secret_that_the_schema_cannot_show_is_hidden_too(shop, operator):
    assert "hunter" not in json.dumps(declare(shop, value=(Any, [Keys()])).input_schema())
    shop.tsumugi.define_workflow("opaque", input=Undescribed)
    refused = submit(operator, f"{RUNS}add/opaque/", {"input": '{"key": "hunter3"'})
    assert errors_of(refused).keys() == {"input"}
    assert "hunter" not in refused.text


@pytest.mark.parametrize(
    ("field", "typed"), [(SECRETS["plain"], "mine"), (SECRETS["model"], '{"key": "mine"}')]
)
def test_a_secret_that_a_refusal_dropped_must_be_typed_again(shop, operator, field, typed):
    declare(shop, value=field, untouched=(SecretStr, SecretStr("usual")), count=(int, Field(ge=0)))
    tab = Tab(operator, START).refused({"value": typed, "count": "-1"})
    assert "Enter them again" in text_of(tab.page)
    for _ in range(2):
        tab = tab.refused({"count": "1"})
        assert errors_of(tab.page).keys() == {"value"}
    tab.submit({"value": typed, "count": "1"})
    value = the_input(shop).value
    assert getattr(value, "key", value).get_secret_value() == "mine"
    assert the_input(shop).untouched.get_secret_value() == "usual"


def test_a_secret_that_a_refusal_dropped_can_be_left_empty_on_purpose(shop, operator):
    declare(shop, value=SECRETS["optional"], count=(int, Field(ge=0)))
    tab = Tab(operator, START).refused({"value": "mine", "count": "-1"})
    tab.submit({"_blank.value": "null", "count": "1"})
    assert the_input(shop).value is None


@pytest.mark.parametrize("kind", [int, float, Decimal, int | None])
@pytest.mark.parametrize("typed", ["12-", "1e", "1,5", "nan"])
def test_a_mistyped_number_is_an_error(shop, operator, kind, typed):
    declare(shop, n=(kind, 5))
    tab = Tab(operator, START)
    assert 'type="number"' not in tab.page.text
    assert errors_of(tab.submit({"n": typed})).keys() == {"n"}


class Line(BaseModel):
    model_config = ConfigDict(strict=True)
    price: Decimal
    weight: float


def test_numbers_keep_their_digits(shop, operator, api):
    numeric = Annotated[Decimal, WithJsonSchema({"type": "number"})]
    declare(shop, price=Decimal, numeric=numeric, lines=list[Line], share=float)
    lines = f'[{{"price": {PRICE}, "weight": 1.50}}]'
    submit(operator, START, {"price": PRICE, "numeric": PRICE, "lines": lines, "share": ".5"})
    body = f'{{"price": {PRICE}, "numeric": {PRICE}, "lines": {lines}, "share": 0.50}}'
    started = api("POST", "runs", f'{{"flow": "typed", "input": {body}, "delay": 1.50}}', 201)
    assert api("GET", f"runs/{started['id']}")["input"]["price"] == PRICE
    for given in (run.input for run in shop.tsumugi.runs()):
        assert given.price == given.numeric == given.lines[0].price == Decimal(PRICE)
        assert (given.share, given.lines[0].weight) == (0.5, 1.5)
    assert len(shop.tsumugi.runs()) == 2


def test_an_events_number_is_a_float_unless_that_would_change_it(shop, operator, api):
    runs, value = (shop.remind.start(), shop.remind.start()), f'{{"a": [{PRICE}, 1.50, 0.1]}}'
    api("POST", f"runs/{runs[0].id}/events/reply/1", f'{{"value": {value}}}')
    submit(operator, f"{RUNS}{runs[1].id}/send/", {"name": "reply/1", "value": value})
    shop.settle()
    for run in runs:
        assert repr(run.wait(0)) == repr({"a": [Decimal(PRICE), 1.5, 0.1]})


@pytest.mark.parametrize(("typed", "expected"), [("a\r\nb", "a\nb"), (" ", " "), ("", "usual")])
def test_text_arrives_as_it_was_typed(shop, operator, typed, expected):
    declare(shop, note=(str, "usual"))
    submit(operator, START, {"note": typed})
    assert the_input(shop).note == expected


@pytest.mark.parametrize(
    ("field", "blank", "expected"),
    [
        ((int | None, 5), "", 5),
        ((int | None, 5), "null", None),
        ((bool | None, True), "null", None),
        ((str | None, Field(default_factory=lambda: "made")), "null", None),
        ((str, "x"), "empty", ""),
        ((str, ...), "empty", ""),
        ((str | None, ...), "null", None),
        ((str | None, ...), "empty", ""),
        ((SecretStr, "x"), "empty", SecretStr("")),
    ],
)
def test_a_blank_can_stand_for_null_or_for_empty_text(shop, operator, field, blank, expected):
    declare(shop, value=field)
    tab = Tab(operator, START)
    assert re.search(f'<option value="{blank}"[^>]*>If blank', tab.page.text)
    tab.submit({"value": "", "_blank.value": blank})
    assert the_input(shop).value == expected


def test_a_refused_form_keeps_what_was_typed_and_chosen(shop, operator):
    declare(shop, note=(str, ...), n=(int | None, 5), count=(int, Field(ge=0)))
    form = {"note": "\r\ntwo\r\nlines", "_blank.n": "null", "count": "-1"}
    page = submit(operator, START, form)
    assert errors_of(page).keys() == {"count"}
    assert ">\n\r\ntwo\r\nlines</textarea>" in page.text
    assert '<option value="null" selected>' in page.text


class Open(BaseModel, extra="allow"):
    size: float | str = 1


@pytest.mark.parametrize(
    ("typed", "expected"),
    [("null", None), ('{"size": 1.5, "more": "a\\r\\u0000"}', Open(size=1.5, more="a\r\0"))],
)
def test_what_the_fields_cannot_express_is_typed_as_json(shop, operator, typed, expected):
    shop.tsumugi.define_workflow("typed", input=Open | None)
    assert "?as=json" in links_of(operator.get(START))
    submit(operator, f"{START}?as=json", {"input": typed})
    assert the_input(shop) == expected


@pytest.mark.parametrize("by_alias", [True, False])
def test_an_error_names_the_field_as_it_was_given(shop, operator, api, by_alias):
    class Dotted(BaseModel, loc_by_alias=by_alias):
        x: int = 0
        other: int = Field(0, alias="x.y", ge=0)
        either: list[int | Address] = []

    shop.tsumugi.define_workflow("typed", input=Dotted)
    errors = errors_of(submit(operator, START, {"x": "1", "x.y": "-1", "either": "[1, {}]"}))
    assert errors.keys() == {"x.y", "either"}
    body = {"flow": "typed", "input": {"x": 1, "x.y": -1, "either": [1, {}]}}
    fields = [problem["field"] for problem in api("POST", "runs", body, 422)["problems"]]
    assert fields == ["input.x.y", "input.either.1", "input.either.1.city"]


@pytest.mark.parametrize("alias", ["_id", "_group", "_token", "_blank.a", "input._id"])
def test_an_alias_does_not_take_a_field_of_the_page(shop, operator, alias):
    declare(shop, value=(str, Field(alias=alias, min_length=2)))
    name = f"input.{alias}"
    assert errors_of(submit(operator, START, {name: "a"})).keys() == {name}
    for _ in range(2):
        submit(operator, START, {name: "a.b"})
    assert [(run.input.value, run.group) for run in shop.tsumugi.runs()] == [("a.b", None)] * 2


class Coupon(BaseModel):
    code: SecretStr

    @field_validator("code")
    @classmethod
    def is_known(cls, code):
        return {}[code.get_secret_value()]


def test_a_validator_that_raises_refuses_the_input(shop, operator, api):
    shop.tsumugi.define_workflow("typed", input=Coupon)
    reply = api("POST", "runs", {"flow": "typed", "input": {"code": "hunter2"}}, 422)
    for said in reply["detail"], text_of(submit(operator, START, {"code": "hunter2"})):
        assert "KeyError" in said
        assert "hunter" not in said


def test_a_fan_out_that_collects_nothing_opens_everywhere(shop, operator, api):
    @shop.rig.flow
    def spread(f: FlowBuilder):
        return f.fan_out("each", shop.rig.echo, over=lambda i, d: [1, 2])

    run = spread.start()
    shop.settle()
    counts = {"total": 2, "succeeded": 2, "failed": 0, "cancelled": 0}
    assert api("GET", f"runs/{run.id}")["result"] == counts
    assert api("GET", f"runs/{run.id}/nodes")["nodes"][0]["result"] == counts
    for path in "", "node/each/":
        assert '"succeeded": 2' in text_of(operator.get(f"{RUNS}{run.id}/{path}"))


@pytest.mark.parametrize("field", SECRETS.values(), ids=SECRETS)
def test_a_default_secret_is_not_shown_with_a_run_or_a_schedule(shop, operator, api, log, field):
    model = create_model("Typed", value=field)

    @shop.rig.flow
    def typed(f: FlowBuilder[model]):
        return f.node("use", shop.rig.echo, input=lambda i, d: Args(i.value))

    typed.upsert_schedule("daily", cron="@daily", input={})
    submit(operator, START, {"_id": "1"})
    shop.settle()
    assert shop.tsumugi.run("typed:1").status().state == "COMPLETED"
    pages = "run/", "run/typed:1/", "run/typed:1/node/use/", "schedule/"
    shown = {path: text_of(operator.get(ADMIN + path)) for path in pages}
    shown |= {
        path: api("GET", path) for path in ("runs/typed:1", "runs/typed:1/nodes", "schedules")
    }
    shown["log"] = log()
    assert [place for place, text in shown.items() if "hunter" in str(text)] == []


def test_a_schedule_that_holds_a_secret_as_plain_text_is_masked(shop, api):
    """Version 0.1.0 stored a plain default like this."""
    declare(shop, value=(Keys, Keys()))
    record = ScheduleRecord(cron="@daily", tz="UTC", input='{"value": {"key": "hunter2"}}')
    shop.rig.commit(lambda draft: schedules.upsert(draft, "typed", "daily", record))
    assert api("GET", "schedules")[0]["input"] == {"value": {"key": "**********"}}
