"""A task that is started with a dict or a list, as the command line does."""

from datetime import date
from decimal import Decimal
from socket import socket
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, HttpUrl, SecretStr, field_validator

from celery_tsumugi import Args, InvalidInputError
from celery_tsumugi.plain import MASK, parse_json, plain
from tests.support import features

PRICE = "12345678901234567.89"


@pytest.fixture
def rig(memory_rig):
    return memory_rig


@pytest.fixture
def bill(rig):
    @rig.task(bind=True)
    def bill(self, price: Decimal, day: date, count: int = None, *more: date, **rest: Decimal):  # noqa: RUF013
        rig.calls.append((price, day, count, more, rest))

    return bill


def call(rig, task, value):
    run = rig.tsumugi.start(task, value)
    rig.drain()
    run.wait(0)
    return rig.calls.pop()


def test_they_are_converted(rig, bill):
    day = date(2030, 1, 2)
    named = parse_json(f'{{"price": {PRICE}, "day": "{day}", "count": null, "tip": 1.10}}')
    assert repr(call(rig, bill, named)) == repr(
        (Decimal(PRICE), day, None, (), {"tip": Decimal("1.10")})
    )
    listed = parse_json(f'[{PRICE}, "{day}", "3", "{day}"]')
    assert call(rig, bill, listed) == (Decimal(PRICE), day, 3, (day,), {})


@pytest.mark.parametrize(
    ("value", "fields"),
    [
        ({"price": 1, "day": "soon", "count": "many"}, ["day", "count"]),
        ({"price": None, "day": "2030-01-02", "tip": "x"}, ["price", "tip"]),
        ([1, "2030-01-02", 1.5, "soon"], ["count", "3"]),
        ({"price": 1}, ["day"]),
    ],
)
def test_or_refused(rig, bill, value, fields):
    with pytest.raises(InvalidInputError) as caught:
        rig.tsumugi.start(bill, value)
    assert [field for field, _ in caught.value.problems] == fields
    assert rig.tsumugi.runs() == []


def test_args_are_taken_as_they_are(rig, bill):
    assert call(rig, bill, Args(1.5, "soon", "many")) == (1.5, "soon", "many", (), {})


def test_what_cannot_be_checked_or_stored_passes(rig):
    @rig.task
    def loose(bare, unknown: "Missing", opaque: list[socket], url: HttpUrl):  # noqa: F821
        rig.calls.append([bare, unknown, opaque, url])

    given = [1.1, "a", [2], "https://example.com/"]
    assert call(rig, loose, given) == given
    with pytest.raises(InvalidInputError, match="url: "):
        rig.tsumugi.start(loose, [1, 2, 3, "no url"])


class Order(BaseModel):
    cents: Annotated[Decimal, AfterValidator(lambda euros: euros * 100)]


@pytest.mark.parametrize("pydantic", [False, True])
def test_a_model_is_validated_once(rig, pydantic):
    @rig.task(pydantic=pydantic)
    def place(order: Order):
        rig.calls.append(order.cents)

    assert call(rig, place, parse_json(f'[{{"cents": {PRICE}}}]')) == Decimal(PRICE) * 100
    with pytest.raises(InvalidInputError, match=r"order\.cents"):
        rig.tsumugi.start(place, {"order": {}})


@features.needs_pydantic_tasks
def test_a_validator_that_needs_celery_s_context_gets_it(rig):
    class Tenant(BaseModel):
        name: str

        @field_validator("name")
        @classmethod
        def prefixed(cls, name, info):
            return info.context["prefix"] + name

    @rig.task(pydantic=True, pydantic_context={"prefix": "eu-"})
    def greet(tenant: Tenant):
        rig.calls.append(tenant.name)

    assert call(rig, greet, {"tenant": {"name": "a"}}) == "eu-a"


def test_a_secret_is_masked(rig):
    @rig.task
    def log_in(password: SecretStr): ...

    run = rig.tsumugi.start(log_in, {"password": "abc"})
    assert plain(run.status().input) == {"password": MASK}
