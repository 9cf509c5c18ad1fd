"""What was valid at the start stays valid, unless a deploy changes its type."""

import inspect
from datetime import UTC, datetime
from typing import Annotated

import pytest
from pydantic import AfterValidator, AnyUrl, Field, FutureDatetime, create_model
from pydantic_core import SchemaValidator
from typing_extensions import TypedDict

from celery_tsumugi import Args, FlowBuilder

PAST = datetime(2020, 1, 1, tzinfo=UTC)


def rebuilds_models():
    return "_use_prebuilt" in inspect.signature(SchemaValidator).parameters


@pytest.fixture
def rig(memory_rig):
    return memory_rig


def define(rig, hint):
    @rig.workflow(name="remind", max_attempts=2)
    def remind(given: hint, step):
        step.wait("sleep", 10)
        return "done"

    return remind


class Meeting(TypedDict):
    at: FutureDatetime
    link: AnyUrl


def start_long_ago(monkeypatch, target, value):
    """pydantic reads the real clock, so the start's own validation is left out."""
    monkeypatch.setattr(target, "validate", lambda given: given)
    return target.start(value)


Reminder = create_model("Reminder", at=(FutureDatetime, ...))


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Reminder, Reminder.model_construct(at=PAST)),
        (FutureDatetime, PAST),
        (list[Annotated[datetime, FutureDatetime()]], [PAST]),
    ],
    ids=["model", "bare", "annotated"],
)
def test_a_future_time_may_pass(rig, monkeypatch, hint, value):
    run = start_long_ago(monkeypatch, define(rig, hint), value)
    rig.pass_time(11)
    assert run.wait(0) == "done"


def test_a_future_time_may_pass_in_a_flow(rig, monkeypatch):
    @rig.flow
    def flow(f: FlowBuilder[Meeting]):
        return f.node("echo", rig.echo, input=lambda i, deps: Args(i["link"].host))

    run = start_long_ago(monkeypatch, flow, {"at": PAST, "link": AnyUrl("https://example.com")})
    rig.drain()
    assert run.wait(0) == "example.com"


@pytest.fixture
def free():
    """Names that are not taken yet, and a type that asks for one."""
    names = {"ada": True}
    return names, Annotated[str, AfterValidator(lambda name: names[name] and name)]


@pytest.mark.parametrize("case", ["model", "dict", "untyped starter", "deploy"])
def test_a_validator_cannot_refuse_a_workflow_that_has_begun(rig, free, case):
    if case in ("untyped starter", "deploy") and not rebuilds_models():
        pytest.skip("this pydantic always checks a model with the model's own validator")
    names, name = free
    hint = dict[str, name] if case == "dict" else create_model("Signup", name=(name, ...))
    workflow = define(rig, hint)
    if case == "untyped starter":
        workflow = rig.twin("starter").tsumugi.define_workflow("remind")
    run = workflow.start({"name": "ada"})
    rig.drain()
    names.clear()
    if case == "deploy":
        define(rig := rig.twin(), create_model("Signup", name=(name, ...), plan=(str, "free")))
    rig.pass_time(11)
    assert run.wait(0) == "done"


def test_nor_one_that_is_retried_or_resumed(rig, free):
    names, name = free

    @rig.workflow(max_attempts=2)
    def signup(given: name, step):
        if len(rig.calls) == 1:
            step.do("note", int)
        rig.calls.append(given)
        names.clear()
        raise RuntimeError

    run = signup.start("ada")
    rig.pass_time(10)
    run.resume()
    rig.drain()
    assert rig.calls == ["ada"] * 3


@pytest.mark.skipif(not rebuilds_models(), reason="this pydantic uses the model's own validator")
def test_nor_a_steps_result_that_the_first_pass_has_used(rig, free):
    names, name = free

    def look_up() -> create_model("User", name=(name, ...)):
        return {"name": "ada"}

    @rig.workflow
    def signup(_, step):
        user = step.do("look up", look_up)
        names.clear()
        step.wait("sleep", 1)
        return user.name

    run = signup.start()
    rig.pass_time(2)
    assert run.wait(0) == "ada"


def test_a_resume_does_not_overturn_a_refusal(rig):
    define(rig, Annotated[str, AfterValidator(int)])
    run = rig.twin("starter").tsumugi.define_workflow("remind").start("no number")
    rig.drain()
    run.resume()
    rig.pass_time(20)
    assert "the input of 'remind' is invalid" in run.status().error


@pytest.mark.parametrize(
    "later",
    [
        create_model("Order", count=(int, ...), owner=(str, ...)),
        create_model("Order", count=(int, Field(gt=5))),
        dict[str, Annotated[int, Field(gt=5)]],
    ],
    ids=["field", "constraint", "no model"],
)
def test_a_deploy_whose_type_refuses_the_input_fails_a_sleeping_run(rig, later):
    run = define(rig, create_model("Order", count=(int, ...))).start({"count": 1})
    rig.drain()
    define(new := rig.twin(), later)
    new.pass_time(200)
    assert "the input of 'remind' is invalid" in run.status().error
    assert run.node("main").attempts == 1
