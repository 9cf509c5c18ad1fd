"""Plain text in a field that is annotated as secret."""

import json
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import pytest
from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr, create_model
from typing_extensions import TypeAliasType, TypedDict

from celery_tsumugi import Args, FlowBuilder
from celery_tsumugi.codec.labels import label
from celery_tsumugi.codec.restoring import rebuild
from celery_tsumugi.codec.values import Stored
from celery_tsumugi.plain import MASK, plain

TEXT = "hunter22"


@dataclass
class Login:
    key: SecretStr = TEXT
    more: list[SecretStr] = field(default_factory=lambda: [TEXT])


class Nested(BaseModel):
    key: SecretStr = TEXT


class Keyed(TypedDict):
    key: SecretStr


class Pair(NamedTuple):
    user: str
    key: SecretStr


class Token(SecretStr):
    pass


@pytest.mark.parametrize(
    ("hint", "default"),
    [
        (SecretStr, TEXT),
        (SecretStr | None, TEXT),
        (SecretBytes, TEXT),
        (Secret[str], TEXT),
        (Token, TEXT),
        (TypeAliasType("Key", SecretStr), TEXT),
        (list[Annotated[SecretStr, "a note"]] | None, [TEXT]),
        (dict[str, SecretStr], {"a": TEXT}),
        (tuple[str, set[SecretStr]], ("a", {TEXT})),
        (Login, Login()),
        (list[Nested], [Nested()]),
        (Nested, {"key": TEXT}),
        (Keyed, {"key": TEXT}),
        (Pair, Pair("a", TEXT)),
        (RootModel[SecretStr], RootModel[SecretStr].model_construct(TEXT)),
    ],
)
def test_it_is_masked_wherever_it_goes(memory_rig, hint, default):
    model = create_model("Input", key=(hint, default), name=(str, "shown"))

    @memory_rig.flow
    def job(f: FlowBuilder[model]):
        return f.node("use", memory_rig.echo, input=lambda i, d: Args([i.key, i.name]))

    job.upsert_schedule("daily", cron="0 0 * * *", input={})
    run = job.start({})
    memory_rig.drain()
    for value in model(), run.status(), run.node("use"), job.schedules():
        text = json.dumps(plain(value))
        assert TEXT not in text and MASK in text and "shown" in text


def test_the_task_gets_a_secret_as_it_does_when_one_is_given(memory_rig):
    @memory_rig.flow
    def job(f: FlowBuilder[Login]):
        f.node("use", memory_rig.echo, input=lambda i, d: Args(i.key))

    job.start({})
    memory_rig.drain()
    assert memory_rig.calls == [SecretStr(TEXT)]


def test_what_0_1_0_stored_as_text_comes_back_wrapped():
    text = json.dumps(
        {"$": ["object", [label(Login), ["key", TEXT, "more", [TEXT]]]]}, separators=",:"
    )
    assert rebuild(Stored(text), Login, "it") == Login(SecretStr(TEXT), [SecretStr(TEXT)])
