"""Flows whose inputs hold sets, and some that only look as if they might.

`describe` prints each flow's version and stored input, with today's code or that of 0.1.0.
"""

import json
from dataclasses import dataclass
from enum import Enum, StrEnum
from functools import partial
from typing import Annotated, Literal

from celery import Celery
from pydantic import AfterValidator, BaseModel, Field, create_model, field_validator

from celery_tsumugi import FlowBuilder, Tsumugi
from celery_tsumugi.codec.values import encode
from celery_tsumugi.model.shape import Trigger

app = Celery("labelled", set_as_current=False)
tsumugi = Tsumugi(app)
REGIONS = {"eu", "us", "jp", "br", "in"}
validated = []


def check(value, allowed):
    return value


def checked(allowed):
    return Annotated[str, AfterValidator(partial(check, allowed=allowed))]


@dataclass
class Checker:
    allowed: frozenset

    def check(self, value):
        return value


class Size(Enum):
    SMALL = "eu"
    LARGE = "us"
    HUGE = "jp"


class Priced(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def in_cents(cls, euros):
        validated.append(euros)
        return euros * 100


WITH_SETS = {
    "partial": checked(REGIONS),
    "nested": checked({"a": [frozenset(REGIONS), {("x", r) for r in REGIONS}]}),
    "numbers": checked({10, 2, 1}),
    "members": checked(set(Size)),
    "method": Annotated[str, AfterValidator(Checker(frozenset(REGIONS)).check)],
    "literal": Literal[tuple(REGIONS)] | None,
    "enum": StrEnum("Region", list(REGIONS)),
    "option": list[Annotated[str, Field(examples=[REGIONS])]] | str,
}
WITHOUT_SETS = {
    "written": Literal["us", "eu", "a, {b}"] | None,
    "alias": Trigger | str,
    "statement": Size | Literal[Size.SMALL, Size.HUGE],
    "text": Annotated[str, Field(pattern="[{z, y}]|eu")],
}
# A list may have been made from a set. Only the version leaves its order out.
WITH_LISTS = {"list": checked(list(REGIONS))}


def declare(name, hint):
    model = create_model(name, __base__=Priced, __module__=__name__, region=(hint, ...))

    def flow(f: FlowBuilder[model]):
        events = [f.wait_for_event(event) for event in "abcde"]
        f.wait_for_event("all", after=set(events) if name in WITH_SETS else events[::-1])

    tsumugi.flow(name=name)(flow)


for name, hint in (WITH_SETS | WITHOUT_SETS | WITH_LISTS).items():
    declare(name, hint)


def describe():
    value = {"cents": 5, "region": "eu"}
    described = {
        name: [flow.shape.version, encode(flow.validate(value), 10**6, "")]
        for name, flow in tsumugi.flows.items()
    }
    print(json.dumps(described, indent=1))
