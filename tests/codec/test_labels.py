"""Versions and labels under different hash seeds, and validators that must have one effect."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, create_model, model_validator

from celery_tsumugi import Args, FlowBuilder, InvalidInputError
from celery_tsumugi.codec.labels import type_digest
from celery_tsumugi.codec.values import Stored
from tests.apps import labelled
from tests.codec.test_values import round_trip
from tests.support.cluster import ROOT

# What `labelled.describe()` printed with 0.1.0 under PYTHONHASHSEED=77.
OLD = json.loads(Path(__file__).with_name("labels_of_0_1_0.json").read_text())

Cents = Annotated[int, AfterValidator(lambda euros: euros * 100)]


@pytest.fixture(scope="module")
def by_seed():
    def describe(seed):
        command = [sys.executable, "-c", "from tests.apps.labelled import *; describe()"]
        env = os.environ | {"PYTHONHASHSEED": seed}
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=env))

    return list(map(describe, "123"))


@pytest.mark.parametrize("name", OLD)
def test_every_process_agrees(by_seed, name):
    versions, texts = zip(*(described[name] for described in by_seed), strict=True)
    assert len(set(versions)) == 1
    assert len(set(texts)) == 1 or name in labelled.WITH_LISTS


@pytest.mark.parametrize("name", labelled.WITHOUT_SETS)
def test_without_a_set_all_is_as_in_0_1_0(by_seed, name):
    assert by_seed[0][name] == OLD[name]


@pytest.mark.parametrize("name", OLD)
def test_what_0_1_0_stored_under_another_seed_is_not_validated_again(name):
    labelled.validated.clear()
    order = labelled.tsumugi.flows[name].restore_input(Stored(OLD[name][1]))
    assert (type(order).__name__, order.cents, labelled.validated) == (name, 500, [])


def test_a_set_of_numbers_gives_one_version_however_it_was_filled():
    one, other = (set(numbers) for numbers in ([10, 2], [2, 10]))
    assert repr(one) != repr(other)
    assert len({type_digest(labelled.checked(each), __name__) for each in (one, other)}) == 1


class Invoice(BaseModel):
    cents: int

    @model_validator(mode="after")
    def in_cents(self):
        self.cents *= 100
        return self


@pytest.mark.parametrize(
    ("hint", "given", "read"),
    [
        (Cents, 5, lambda i: i),
        (dict[str, list[Cents]], {"a": [5]}, lambda i: i["a"][0]),
        (Invoice, {"cents": 5}, lambda i: i.cents),
        (list[Invoice] | None, [{"cents": 5}], lambda i: i[0].cents),
    ],
)
def test_any_kind_of_validator_has_its_effect_once(memory_rig, hint, given, read):
    @memory_rig.task
    def keep(value: hint) -> hint:
        return value

    @memory_rig.workflow
    def inner(value: hint, step) -> hint:
        return step.do("keep", keep, value)

    @memory_rig.flow
    def outer(f: FlowBuilder[hint]):
        return f.node("keep", keep, input=lambda i, d: Args(i))

    runs = inner.start(given), outer.start(given)
    memory_rig.drain()
    assert [(read(run.status().input), read(run.wait(0))) for run in runs] == [(500, 500)] * 2


def test_a_deploy_that_adds_a_field_does_not_repeat_a_validator():
    stored = create_model("Order", cents=(Cents, ...), invoice=(Invoice, ...))
    today = create_model("Order", cents=(Cents, ...), invoice=(Invoice, ...), note=(str, "none"))
    order = round_trip(stored(cents=5, invoice={"cents": 7}), today)
    assert (type(order), order.cents, order.invoice.cents, order.note) == (today, 500, 700, "none")


def test_nor_what_a_dataclass_does_after_init():
    @dataclass
    class Base:
        cents: int

        def __post_init__(self):
            self.cents *= 100

    stored = make_dataclass("Order", [], bases=(Base,))
    today = make_dataclass("Order", [("note", str, "none")], bases=(Base,))
    assert round_trip(stored(5), today).cents == 500


def test_a_changed_class_still_refuses_what_does_not_fit():
    stored = create_model("Order", count=(int, ...))
    with pytest.raises(InvalidInputError, match="less than 3"):
        round_trip(stored(count=5), create_model("Order", count=(int, Field(lt=3))))


def test_a_namesake_from_another_module_gets_its_validators():
    stored = create_model("Order", __module__="shop", cents=(int, ...))
    assert round_trip(stored(cents=5), create_model("Order", cents=(Cents, ...))).cents == 500
