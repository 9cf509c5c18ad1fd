"""Refusing a value costs little, however many of its items are bad."""

import resource
import subprocess
import sys
from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic_core import SchemaValidator

from celery_tsumugi import InvalidInputError
from celery_tsumugi.codec.restoring import rebuild
from celery_tsumugi.codec.validation import validate
from celery_tsumugi.codec.values import Stored, encode
from tests.support.cluster import ROOT

# Before pydantic offered this, nothing could change how a model checks its own fields.
REACHES_INTO_MODELS = "_use_prebuilt" in (SchemaValidator.__text_signature__ or "")


class Order(BaseModel):
    default: list[int] = []
    filter: dict[str, str] = {"type": "list"}


class Tree(BaseModel):
    orders: list[Order] = []
    below: "Tree | None" = None


@dataclass
class Batch:
    items: list[int]


def places(value, hint):
    with pytest.raises(InvalidInputError) as refused:
        validate(value, hint, "it")
    return [place for place, _ in refused.value.problems]


def refuse_millions():
    resource.setrlimit(resource.RLIMIT_AS, (512 * 2**20, 512 * 2**20))
    bad = ["x"] * 2_000_000
    assert places(bad, list[int]) == ["0"]
    assert places({"items": bad}, Batch) == ["items.0"]
    if REACHES_INTO_MODELS:
        nested = {"below": {"orders": [{}, {"default": bad}]}}
        assert places(nested, Tree) == ["below.orders.1.default.0"]


def test_millions_of_bad_items_are_refused_under_a_cap_on_memory():
    program = f"from {__name__} import *; refuse_millions()"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_small_value_has_all_its_problems_listed():
    assert places({"default": ["x", 1, "y"]}, Order) == ["default.0", "default.2"]


def test_a_large_value_is_converted_like_a_small_one_and_validators_run_once():
    calls = []
    hint = Annotated[Tree, AfterValidator(lambda tree: calls.append(tree) or tree)]
    tree = validate({"below": {"orders": [{"default": ["1"] * 50_000}]}}, hint, "it")
    assert tree == Tree(below=Tree(orders=[Order(default=[1] * 50_000)]))
    assert len(calls) == 1


class Pupil(BaseModel):
    cls: str


class Shifted(BaseModel):
    model_config = ConfigDict(extra="allow")

    first: int = Field(alias="second")
    second: int = Field(alias="third")


@pytest.mark.parametrize("model", [Pupil(cls="4b"), Shifted(second=1, third=2)], ids=repr)
def test_a_model_comes_back_whatever_its_fields_are_called(model):
    assert rebuild(Stored(encode(model, 1000, "it")), type(model), "it") == model
