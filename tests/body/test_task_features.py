"""Celery's own wrappers around a task's function."""

from functools import wraps
from typing import Annotated

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    SecretStr,
    computed_field,
)

from celery_tsumugi import Args, context
from tests.support import features


class Invoice(BaseModel):
    model_config = ConfigDict(extra="forbid")

    cents: Annotated[int, AfterValidator(lambda euros: euros * 100)]
    token: SecretStr
    margin: int = Field(0, exclude=True)

    @computed_field
    def is_large(self) -> bool:
        return self.cents > 1000


@pytest.mark.parametrize("options", [{}, {"autoretry_for": (OSError,)}, {"bind": True}], ids=str)
@features.needs_pydantic_tasks
def test_with_pydantic_true_a_run_gets_the_model_and_hooks_get_the_dump(memory_rig, options):
    def on_success(self, dump, *_):
        memory_rig.calls.append(dump["cents"])

    @memory_rig.task(pydantic=True, on_success=on_success, **options)
    def bill(*_) -> Invoice:
        return Invoice(cents=5, token="abc", margin=7)

    run = memory_rig.start(bill)
    memory_rig.drain()
    assert run.wait(0) == Invoice(cents=5, token="abc", margin=7)
    assert (memory_rig.calls, bill()["token"]) == ([500], "**********")


@features.needs_pydantic_tasks
def test_pydantic_dump_kwargs_decide_what_is_stored(memory_rig):
    @memory_rig.task(pydantic=True, pydantic_dump_kwargs={"include": {"cents"}})
    def bill() -> Invoice:
        return Invoice(cents=5, token="abc")

    run = memory_rig.start(bill)
    memory_rig.drain()
    assert memory_rig.twin().tsumugi.run(run.id).wait(0) == {"cents": 500}


class Handle:
    pass


class Opened(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    handle: Annotated[Handle | str, PlainSerializer(lambda handle: "open")]


@features.needs_pydantic_tasks
def test_with_pydantic_true_a_model_that_cannot_be_stored_goes_as_its_dump(memory_rig):
    @memory_rig.task(pydantic=True)
    def open_it() -> Opened:
        return Opened(handle=Handle())

    run = memory_rig.start(open_it)
    memory_rig.drain()
    assert run.wait(0).handle == "open"


@pytest.mark.parametrize("pydantic", [False, True])
def test_autoretry_for_sees_what_a_coroutine_raises(memory_rig, pydantic):
    def fetch_at_once(times: int) -> int:
        if context().attempt < times:
            raise OSError
        return context().attempt

    @memory_rig.task(pydantic=pydantic, autoretry_for=(OSError,), default_retry_delay=1)
    @wraps(fetch_at_once)
    async def fetch(times):
        return fetch_at_once(times)

    run = memory_rig.tsumugi.start(fetch, Args(3))
    memory_rig.pass_time(10)
    assert run.wait(0) == 3


def test_spawning_in_a_hook_is_refused_aloud(memory_rig, caplog):
    rig = memory_rig

    @rig.task(on_success=lambda *_: context().spawn(0, rig.echo))
    def parent():
        return 1

    run = rig.start(parent)
    rig.drain()
    assert (run.wait(0), rig.calls) == (1, [])
    assert "comes after the task's end" in caplog.text
