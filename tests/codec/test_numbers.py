"""Numbers in JSON that comes in."""

from copy import deepcopy
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Any

import pytest
from pydantic import BaseModel, Field, Secret

from celery_tsumugi import FlowBuilder, InvalidInputError
from celery_tsumugi.plain import parse_json
from tests.cli.conftest import invoke

PRICE = "12345678901234567.89"


@dataclass
class Line:
    price: Decimal


class Order(BaseModel):
    price: Decimal
    lines: list[Line] = []
    weight: float = 0
    note: Any = None


class Strict(BaseModel, strict=True):
    price: Decimal = Field(max_digits=19, decimal_places=2)
    day: date | None = None
    either: tuple[Decimal | str, ...] = ()
    count: int = 0


def flow_of(rig, hint):
    def priced(f):
        f.wait_for_event("go")

    priced.__annotations__["f"] = FlowBuilder[hint]
    return rig.flow(priced)


def stored(rig, hint, text):
    return flow_of(rig, hint).start(parse_json(text)).status().input


@pytest.mark.parametrize("digits", [PRICE, "1.10", "0.1", "-0.000", "1E+400", "1E-400"])
@pytest.mark.parametrize(
    ("hint", "text", "read"),
    [
        (Decimal, "%s", lambda i: i),
        (Decimal | None, "%s", lambda i: i),
        (str | Decimal, "%s", lambda i: i),
        (Secret[Decimal], "%s", lambda i: i.get_secret_value()),
        (Annotated[Decimal, Field(strict=True)], "%s", lambda i: i),
        (dict[str, list[Decimal]], '{"a": [%s]}', lambda i: i["a"][0]),
        (Order, '{"price": %s}', lambda i: i.price),
        (Order, '{"price": 1, "lines": [{"price": %s}]}', lambda i: i.lines[0].price),
        (Strict, '{"price": 1, "day": "2030-01-02", "either": [%s]}', lambda i: i.either[0]),
    ],
)
def test_a_decimal_gets_every_digit(memory_rig, hint, text, read, digits):
    value = read(stored(memory_rig, hint, text % digits))
    assert (type(value), str(value)) == (Decimal, digits)


def test_a_strict_model_judges_the_exact_number_and_stays_strict(memory_rig):
    flow = flow_of(memory_rig, Strict)
    run = flow.start(parse_json('{"price": 99999999999999999.99}'))
    assert run.status().input.price == Decimal("99999999999999999.99")
    for text, field in [
        ('{"price": 1.10, "count": "1"}', "count"),
        ('{"price": 1.10, "count": 1.00}', "count"),
        ('{"price": 1.100000000000000000001}', "price"),
    ]:
        with pytest.raises(InvalidInputError) as caught:
            flow.start(parse_json(text))
        assert [place for place, _ in caught.value.problems] == [field]


def test_all_else_gets_a_float(memory_rig):
    flow = flow_of(memory_rig, Order)
    run = flow.start(parse_json('{"price": 1, "weight": 1.10, "note": [1.10]}'))
    run.send("go", parse_json('{"a": 1.10}'))
    memory_rig.drain()
    order = run.status().input
    for value in order.weight, order.note[0], run.node("go").result["a"]:
        assert (type(value), value) == (float, 1.1)
    assert type(stored(memory_rig.twin(), Any, "1.10")) is float


def test_a_copy_keeps_the_digits(memory_rig):
    run = flow_of(memory_rig, Decimal).start(deepcopy(parse_json(PRICE)))
    assert run.status().input == Decimal(PRICE)


@pytest.mark.parametrize("text", ["1e999999999", "[1e-999999999]", "1e" + "9" * 30])
def test_a_huge_exponent_is_refused(text):
    with pytest.raises(InvalidInputError, match="out of range"):
        parse_json(text)


@pytest.mark.parametrize("source", ["argument", "file", "stdin"])
def test_the_command_line(memory_rig, tmp_path, source):
    flow_of(memory_rig, Order)
    text = f'{{"price": {PRICE}}}'
    (tmp_path / "order.json").write_text(text, encoding="utf-8-sig")
    given = {"argument": text, "file": f"@{tmp_path}/order.json", "stdin": "-"}[source]
    memory_rig.runtime.close = lambda: None
    invoke(memory_rig.app, "start", "priced", "--id", "1", "--input", given, stdin=text)
    assert memory_rig.tsumugi.run("priced:1").status().input.price == Decimal(PRICE)
