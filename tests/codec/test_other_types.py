"""Subclasses of built-in types, and the types that Celery's JSON serializer knows."""

import json
import typing
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Awaitable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from functools import cache, partial, wraps
from typing import Any, Generic, NotRequired, Self, TypeVar

import pytest
from django.utils.functional import lazystr
from kombu.utils import json as kombu_json
from pydantic import BaseModel, ConfigDict

from celery_tsumugi import Args, InvalidInputError, UnstorableValueError
from celery_tsumugi.codec.callables import return_hint
from celery_tsumugi.codec.restoring import rebuild
from celery_tsumugi.codec.values import Stored, decode, encode


def round_trip(value, hint=Any):
    return rebuild(Stored(encode(value, 10**6, "it")), hint, "it")


@dataclass
class Item:
    name: str


class Basket(list[Item]):
    pass


class Sku(str):
    def __new__(cls, number):
        return super().__new__(cls, f"sku-{number}")


class Moment(datetime):
    pass


@dataclass
class Stock:
    counts: Counter[str]
    sku: Sku
    at: Moment


class Shelf(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    sku: Sku


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (Counter("aab"), Counter),
        (Counter("aab"), Counter[str] | None),
        ([OrderedDict(a=Sku(1))], list[OrderedDict[str, Sku]]),
        (defaultdict(list, a=[Item("x")]), defaultdict[str, list[Item]]),
        (defaultdict(int, a=1), defaultdict),
        (Basket([Item("x")]), Basket),
        (bytearray(b"a"), bytearray),
        (Stock(Counter("a"), Sku(1), Moment(2026, 1, 1, tzinfo=UTC)), Stock),
    ],
    ids=repr,
)
def test_a_subclass_comes_back_where_it_is_annotated(value, hint):
    again = round_trip(value, hint)
    assert (type(again), again, repr(again)) == (type(value), value, repr(value))


def test_subclasses_as_arguments_and_as_a_workflows_input(memory_rig):
    @memory_rig.task
    def top(counts: Counter[str]):
        return counts.most_common(1)

    @memory_rig.workflow
    def flow(shelf: Shelf, step):
        return type(shelf.sku).__name__, step.do("top", top, Counter("abb"))

    run = flow.start(Shelf(sku=Sku(1)))
    memory_rig.drain()
    assert run.wait(0) == ("Sku", [("b", 2)])


class NotATime(datetime):
    """As ``pandas.NaT``."""

    def __ne__(self, other):
        return True


class Precise(datetime):
    """As ``pandas.Timestamp``."""

    nanosecond = 1


class Duration(timedelta):
    """As pendulum's, where each field has the sign of the whole."""

    seconds = -3600


def test_a_subclass_is_never_stored_as_another_value():
    assert round_trip(Duration(hours=-1)) == timedelta(hours=-1)
    for value, cure in (NotATime(1, 1, 1), "Use None"), (Precise(1, 1, 1), "Round it"):
        with pytest.raises(UnstorableValueError, match=cure):
            round_trip(value)


def test_months_are_stored_only_where_they_have_a_length():
    class Months(timedelta):
        months = 1

    class Interval(Months):
        start = datetime(2027, 1, 1, tzinfo=UTC)

    assert round_trip(Interval(days=31)) == timedelta(days=31)
    with pytest.raises(UnstorableValueError, match="Give it in days"):
        round_trip(Months(days=30))


def test_what_an_earlier_release_stored_wrongly_can_be_read():
    assert decode('{"$":["datetime",["NaT",null]]}') is None
    assert decode('{"$":["uuid","user_7"]}') == "user_7"
    elsewhere = '{"$":["datetime",["2026-01-01T01:00:00+01:00","Mars/Olympus"]]}'
    assert decode(elsewhere) == datetime(2026, 1, 1, tzinfo=UTC)


@dataclass
class Money:
    cents: int


class Tag:
    def __json__(self):
        return {"tag": 1}


@pytest.fixture
def registered(monkeypatch):
    for table in "_encoders", "_decoders":
        monkeypatch.setattr(kombu_json, table, dict(getattr(kombu_json, table)))
    kombu_json.register_type(Fraction, "fraction", str, Fraction)
    kombu_json.register_type(Money, "money", lambda money: money.cents, Money)
    return monkeypatch


def test_what_celerys_serializer_takes_comes_back_as_in_celery(registered):
    value = [lazystr("hello"), Fraction(1, 3), {"price": Money(5)}, Tag()]
    assert round_trip(value) == kombu_json.loads(kombu_json.dumps(value))
    assert type(round_trip(value)[0]) is str
    assert round_trip(Item(Fraction(1, 2)), Item) == Item(Fraction(1, 2))


def test_a_registered_dataclass_keeps_the_form_that_0_1_0_reads(registered):
    both = json.loads(encode(Money(5), 999, "it"))
    registered.undo()
    assert both["$"] == json.loads(encode(Money(5), 999, "it"))["$"]


def test_without_the_registration_a_run_is_listed_but_no_task_gets_plain_data(
    memory_rig, registered
):
    run = memory_rig.tsumugi.start(memory_rig.echo, Args(Fraction(1, 3)))
    registered.undo()
    memory_rig.drain()
    status = run.status()
    assert status.input == {"value": {"__type__": "fraction", "__value__": "1/3"}}
    assert ("register_type" in status.error, memory_rig.calls) == (True, [])


def test_a_lazy_string_serves_as_a_typed_input(memory_rig):
    @memory_rig.workflow
    def greet(item: Item, step):
        return item.name

    run = greet.start({"name": lazystr("hello")})
    memory_rig.drain()
    assert run.wait(0) == "hello"


@dataclass
class Client:
    url: str

    def __call__(self) -> Item: ...
    def copy(self) -> "Self | None": ...
    def later(self) -> Awaitable[Item]: ...
    @classmethod
    def open(cls) -> Self: ...
    @classmethod
    def all(cls) -> list[Self]: ...
    @staticmethod
    @cache
    def cached() -> "Item": ...


class Pooled(Client):
    pass


@pytest.mark.parametrize(
    ("target", "hint"),
    [
        (Client("u"), Item),
        (partial(Client("u")), Item),
        (Pooled("u").copy, Pooled | None),
        (Pooled.open, Pooled),
        (Client.all, list[Client]),
        (Client("u").later, Item),
        (Client.cached, Item),
        (Client, Client),
        (len, Any),
        ([].append, Any),
    ],
)
def test_the_result_type_of_any_callable(target, hint):
    assert return_hint(target) == hint


def with_session(function):
    @wraps(function)
    def wrapper(*args):
        return function("session", *args)

    return wrapper


class Handler:
    def __call__(self, item: Item, step):
        return item.name


@with_session
def decorated(session: str, item: Item, step):
    return item.name


@pytest.mark.parametrize("function", [Handler(), partial(Handler.__call__, None), decorated])
def test_a_workflow_may_be_any_callable(memory_rig, function):
    run = memory_rig.workflow(name="w")(function).start({"name": "silk"})
    memory_rig.drain()
    assert run.wait(0) == "silk"


T = TypeVar("T")


class Part(typing.TypedDict):
    count: int
    parts: "NotRequired[list[Part]]"


class Page(typing.TypedDict, Generic[T], total=False):
    items: list[T]


@dataclass
class Catalogue:
    page: Page[Part]


def test_a_typed_dict_of_the_standard_library_is_an_input(memory_rig):
    @memory_rig.workflow
    def flow(catalogue: Catalogue, step):
        return catalogue.page

    run = flow.start({"page": {"items": [{"count": "1", "parts": [{"count": "2"}]}]}})
    memory_rig.drain()
    assert run.wait(0) == {"items": [{"count": 1, "parts": [{"count": 2}]}]}
    with pytest.raises(InvalidInputError, match=r"page\.items\.0\.count: Field required"):
        flow.start({"page": {"items": [{}]}})
