"""A replay gets the class, the attributes and the text that the first pass caught."""

import gc
import json
import subprocess
import sys
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from decimal import Decimal
from http import HTTPStatus
from types import ModuleType
from typing import Annotated

import botocore.session
import pytest
from django.core.exceptions import ValidationError as DjangoError
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import PydanticCustomError

from celery_tsumugi import NonRecoverableError
from celery_tsumugi.body.steps import caught


def replayed(error):
    return caught.load(caught.dump(error))


def raised_by(call, *args):
    with pytest.raises(Exception) as info:
        call(*args)
    return info.value


@dataclass(frozen=True)
class Frozen(Exception):
    code: int


@dataclass(frozen=True, slots=True, kw_only=True)
class FrozenSlots(Exception):
    code: int
    reason: str | None


class Slotted(Exception):
    __slots__ = ("__private", "code", "never_set")

    def __init__(self, *, code):
        self.code, self.__private = code, "p"

    def __str__(self):
        return f"{self.code} {self.__private}"


class OwnNew(KeyError):
    def __new__(cls, *, key):
        return super().__new__(cls)

    def __init__(self, *, key):
        super().__init__(key, "extra")


class Batch(ExceptionGroup):
    def __new__(cls, errors, code):
        group = super().__new__(cls, f"code {code}", errors)
        group.code = code
        return group


class Detail(str):
    """As Django REST framework's `ErrorDetail`."""

    def __new__(cls, text, code):
        detail = super().__new__(cls, text)
        detail.code = code
        return detail


Place = namedtuple("Place", "line column")


def noted():
    error = ValueError("postgres://ada:secret@db/" + "x" * 5000)
    error.add_note("while importing")
    return error


def state(value, seen=()):
    """All that can be seen of a value, in a form that compares."""
    if any(value is other for other in seen):
        return "itself"
    if isinstance(value, BaseException):
        seen = (*seen, value)
        names = [name for name in dir(value) if not name.startswith("__") and name != "obj"]
        names += ["__cause__", "__notes__"]
        found = {name: getattr(value, name, "unset") for name in names}
        parts = {name: part for name, part in found.items() if not callable(part)}
        return type(value), str(value), state(parts, seen)
    if isinstance(value, dict):
        return type(value), [(key, state(item, seen)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [state(item, seen) for item in value]
    return type(value), value, getattr(value, "code", None)


ERRORS = {
    "frozen": Frozen(51),
    "frozen slots": FrozenSlots(code=51, reason=None),
    "slots": Slotted(code=7),
    "own new": OwnNew(key="k"),
    "django fields": DjangoError({"email": ["taken"], "age": DjangoError("low", code="min")}),
    "django params": DjangoError("%(n)s is odd", code="odd", params={"n": 3}),
    "os": OSError(18, "cross-device", "a", None, "b"),
    "os without errno": OSError("plain"),
    "blocking": BlockingIOError(11, "again", 5),
    "unicode": raised_by(b"ab\xff".decode),
    "json": raised_by(json.loads, '{"a": }'),
    "syntax": raised_by(compile, "a b", "f.py", "exec"),
    "import": ImportError("no", name="m", path="p"),
    "attribute": raised_by(getattr, object(), "x"),
    "stop": StopIteration(3),
    "process": subprocess.CalledProcessError(2, ["ls", "-l"], b"out", b"err"),
    "expired": subprocess.TimeoutExpired("ls", 1.5),
    "groups": ExceptionGroup("a", [Frozen(1), ExceptionGroup("b", (OSError(2, "gone"),))]),
    "own group": Batch([KeyError("k")], 4),
    "subclasses": ValueError({"email": [Detail("taken", "unique")]}, Place(1, 2), OrderedDict(a=1)),
    "long, with a password and a note": noted(),
}


@pytest.mark.parametrize("case", ERRORS)
def test_it_is_the_same_however_its_class_is_built(case):
    error = ERRORS[case]
    assert state(replayed(error)) == state(error)
    assert state(replayed(replayed(error))) == state(error)


def test_errors_that_refer_to_each_other_still_do():
    # As after `except RuntimeError as wrapper: raise wrapper.args[0]`.
    error = TimeoutError("slow")
    error.__context__ = RuntimeError(error)
    error.__context__.__cause__ = error
    again = replayed(error)
    assert (again.__context__.args, again.__context__.__cause__) == ((again,), again)


def test_one_that_0_1_0_stored_without_its_slots():
    error = ERRORS["unicode"]
    data = json.loads(caught.dump(error)) | {"attributes": {}}
    assert state(caught.load(json.dumps(data))) == state(error)


def test_an_argument_that_is_partly_lost_keeps_the_class():
    error = raised_by(Decimal, "x")
    assert (type(replayed(error)), str(replayed(error))) == (type(error), str(error))


def refuse(_):
    raise ValueError("no")


def refuse_in_own_words(_):
    raise PydanticCustomError("own", "not {what}", {"what": "this"})


class Form(BaseModel):
    age: Annotated[int, Field(gt=0)]
    tags: list[int]
    name: Annotated[str, AfterValidator(refuse)]
    code: Annotated[str, AfterValidator(refuse_in_own_words)]


FILLED = {"age": 0, "tags": 1, "name": "a", "code": "b"}


@pytest.mark.parametrize(
    ("call", "given"),
    [
        (Form.model_validate, FILLED),
        (Form.model_validate, object()),
        (Form.model_validate_json, json.dumps(FILLED)),
    ],
)
def test_pydantics_error(call, given):
    error = raised_by(call, given)
    again = replayed(error)
    assert (type(again), str(again)) == (ValidationError, str(error))
    assert repr(again.errors()) == repr(error.errors())


def test_an_input_that_a_model_hides_is_not_stored():
    class Login(BaseModel):
        model_config = ConfigDict(hide_input_in_errors=True)
        pin: int

    error = raised_by(Login.model_validate, {"pin": "hunter2"})
    assert "hunter2" not in caught.dump(error)
    assert str(replayed(error)) == str(error)


class Refused(Exception):
    def __init__(self, response):
        self.response = response

    def __str__(self):
        return f"status {self.response.start}"


@pytest.mark.parametrize(
    ("error", "lost"),
    [
        (KeyError(range(3)), lambda e: e.args[0]),
        (Refused(range(503, 504)), lambda e: e.response),
        (raised_by((b"a" * 70_000 + b"\xff").decode), lambda e: e.object),
    ],
    ids=["argument", "attribute", "slot"],
)
def test_the_text_outlasts_a_value_that_cannot_be_stored(error, lost):
    again = replayed(replayed(error))
    assert (isinstance(again, type(error)), str(again)) == (True, str(error))
    with pytest.raises(NonRecoverableError, match="cannot be stored"):
        bool(lost(again))


def not_found(session, service):
    made = session.create_client(
        service, "eu-west-1", aws_access_key_id="a", aws_secret_access_key="b"
    )
    return made.exceptions.ResourceNotFoundException


def test_botocores_classes_of_one_name_are_told_apart():
    session = botocore.session.Session()
    table = not_found(session, "dynamodb")
    stored = caught.dump(table({"Error": {"Code": "Gone"}}, "GetItem"))
    stream = not_found(session, "kinesis")
    assert type(caught.load(stored)) is table
    assert type(replayed(stream({}, "GetRecords"))) is stream
    # Each session has classes of its own, and we cannot know which the workflow names.
    of_later_session = not_found(botocore.session.Session(), "dynamodb")
    again = caught.load(stored)
    assert [isinstance(again, k) for k in (table, of_later_session, stream)] == [True, True, False]
    assert again.response == {"Error": {"Code": "Gone"}}


def test_twins_that_nothing_holds_go_by_their_order():
    twins = [type("Twin", (Exception,), {}) for _ in range(3)]
    assert [type(replayed(kind())) for kind in twins] == twins


def test_a_class_that_each_pass_defines_anew(memory_rig):
    @memory_rig.workflow
    def flow(_, step):
        class Local(Exception):
            pass

        def fail():
            raise Local

        try:
            step.do("fail", fail)
        except Local:
            step.wait("a", 1)
            step.wait("b", 1)

    run = flow.start()
    memory_rig.pass_time(3)
    assert run.status().state == "COMPLETED"


@pytest.fixture
def deploy(monkeypatch):
    def deploy(name, source):
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        exec(source, vars(module))
        return module

    return deploy


def stored_and_unloaded(module, name):
    stored = caught.dump(getattr(module, name)("no"))
    vars(module).clear()
    # We keep the classes that we have looked into, which a new process would not have.
    caught._slots.cache_clear()
    gc.collect()
    return stored


def test_a_class_that_a_deploy_has_moved(deploy):
    source = "class Rejected(ValueError): pass"
    other = deploy("shop_mail", source)
    stored = stored_and_unloaded(deploy("shop_pay", source), "Rejected")
    # While it is not loaded, a class that only shares its name does not take its place.
    absent = caught.load(stored)
    assert (isinstance(absent, ValueError), isinstance(absent, other.Rejected)) == (True, False)
    moved = deploy("shop_errors", source)
    assert type(caught.load(stored)) is moved.Rejected


def test_a_stored_name_is_never_imported(deploy):
    module = deploy("shop_lazy", "class Late(KeyError): pass")
    stored = stored_and_unloaded(module, "Late")
    module.__getattr__ = lambda name: pytest.fail(f"{name} was asked for")
    assert isinstance(caught.load(stored), KeyError)
    del module.__getattr__
    assert isinstance(caught.load(stored.replace("shop_lazy", "this")), KeyError)
    assert "this" not in sys.modules


def calls_of_last_pass(rig, name, work):
    """Counts the function calls of a replay past the steps."""
    counts = []

    @rig.workflow(name=name)
    def flow(_, step):
        def count(*_):
            counts[-1] += 1

        counts.append(0)
        sys.setprofile(count if len(counts) > 1 else None)
        try:
            for number in range(300):
                try:
                    step.do(str(number), work)
                except Exception:
                    continue
        finally:
            sys.setprofile(None)
        step.wait("sleep", 1)

    flow.start()
    rig.pass_time(2)
    assert len(counts) == 2
    return counts[-1]


@pytest.mark.parametrize("kind", [Frozen, type("Made", (OSError,), {})], ids=["named", "made"])
@pytest.mark.parametrize("value", [410, HTTPStatus.GONE], ids=["plain", "enum"])
def test_a_replay_past_errors_costs_about_what_one_past_results_does(memory_rig, kind, value):
    def fail():
        raise kind(value)

    def succeed() -> type(value):
        return value

    results = calls_of_last_pass(memory_rig, "results", succeed)
    errors = calls_of_last_pass(memory_rig, "errors", fail)
    assert errors < 2 * results
