import enum
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from ipaddress import IPv4Address
from typing import Annotated, Any, NamedTuple, Optional
from uuid import UUID, uuid4

import pytest
from pydantic import (
    AfterValidator,
    AnyUrl,
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    RootModel,
    Secret,
    SecretStr,
    computed_field,
    create_model,
)
from typing_extensions import TypedDict

from celery_tsumugi import InvalidInputError, UnstorableValueError, ValueTooLargeError
from celery_tsumugi.codec.hints import hints_of
from celery_tsumugi.codec.restoring import rebuild
from celery_tsumugi.codec.values import Stored, encode
from tests.support.values import SAMPLES


def round_trip(value, hint=Any):
    text = encode(value, 10**6, "it")
    assert "\x00" not in text.encode().decode()
    return rebuild(Stored(text), hint, "it")


@pytest.mark.parametrize("value", SAMPLES, ids=ascii)
def test_a_value_keeps_its_type(value):
    assert repr(round_trip({"in": [value]})) == repr({"in": [value]})


def test_an_integer_too_long_to_print():
    assert round_trip(-(10**5000)) == -(10**5000)


class Colour(enum.Enum):
    RED = (255, 0, 0)


class Level(enum.IntEnum):
    HIGH = 2


@dataclass(frozen=True)
class Pixel:
    colour: Colour
    when: date


class Pair(NamedTuple):
    left: Level
    right: str


class Basket(TypedDict):
    pixel: Pixel


class Account(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    user_name: str = Field(alias="userName")
    password: SecretStr
    site: AnyUrl
    address: IPv4Address
    pin: Secret[int]
    balance: Decimal
    level: Level
    internal: bytes = Field(exclude=True)

    @computed_field
    def shouted(self) -> str:
        return self.user_name.upper()


PIXEL = Pixel(Colour.RED, date(2026, 1, 1))
ACCOUNT = Account(
    userName="ada",
    password=SecretStr("s3cret"),
    site=AnyUrl("https://example.com/"),
    address=IPv4Address("127.0.0.1"),
    pin=1234,
    balance=Decimal("0.10"),
    level=Level.HIGH,
    internal=b"\xff",
)


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (ACCOUNT, Account),
        (PIXEL, Optional[Pixel]),  # noqa: UP045
        ({Level.HIGH: [PIXEL]}, dict[Level, list[Pixel]]),
        (Pair(Level.HIGH, "x"), Pair),
        ({"pixel": PIXEL}, Basket),
        (RootModel[list[int]]([1]), RootModel[list[int]]),
        (Colour.RED, Annotated[Colour, "a note"]),
    ],
)
def test_classes_are_rebuilt_from_the_annotation(value, hint):
    rebuilt = round_trip(value, hint)
    assert (rebuilt, repr(rebuilt)) == (value, repr(value))


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None
    cents: Annotated[int, AfterValidator(lambda euros: euros * 100)] = 0
    token: UUID = Field(default_factory=uuid4)


class Twin(Patch):
    pass


class Richer(Patch):
    model_config = ConfigDict(extra="allow")

    account: Account
    pixels: set[Pixel] = set()
    _cache: dict = PrivateAttr(default_factory=dict)


@dataclass
class Tally:
    name: str = None
    count: int = field(init=False, default=0)
    lock: object = field(init=False, default_factory=threading.Lock, repr=False, compare=False)


def test_a_model_comes_back_as_it_was_with_no_second_validation():
    patch = Patch(name="a", cents=5)
    rebuilt = round_trip(round_trip(patch, Patch), Patch)
    assert (rebuilt, rebuilt.model_dump(exclude_unset=True)) == (patch, {"name": "a", "cents": 500})


def test_subclasses_unions_and_what_init_does_not_take():
    richer, tally = Richer(account=ACCOUNT, pixels={PIXEL}, more=1), Tally()
    richer._cache["a"], tally.count = 1, 3
    for value, hint in (
        (Twin(), Patch | Twin),
        (richer, Patch),
        (Level.HIGH, int | Level),
        (tally, Tally),
    ):
        rebuilt = round_trip([value], list[hint])[0]
        assert (type(rebuilt), rebuilt) == (type(value), value)


def test_after_a_deploy_that_changes_a_model_its_data_is_validated():
    stored = Patch(name="7")
    today = create_model("Patch", name=(int, ...), email=(str, "none"), token=(UUID, ...))
    rebuilt = round_trip(stored, today)
    assert (type(rebuilt), rebuilt.name, rebuilt.email, rebuilt.token) == (
        today,
        7,
        "none",
        stored.token,
    )
    with pytest.raises(InvalidInputError, match="age: Field required"):
        round_trip(stored, create_model("Patch", age=(int, ...)))


def test_only_the_annotation_names_classes():
    assert round_trip({PIXEL}) == [round_trip(PIXEL, dict)]
    assert round_trip(PIXEL) == {"colour": (255, 0, 0), "when": date(2026, 1, 1)}


def test_a_loose_annotation_is_not_enforced():
    assert round_trip("7", int) == "7"
    assert round_trip(None, Pixel) is None


def test_an_annotation_that_does_not_resolve_spoils_no_other():
    def task(a: "OnlyForTypeCheckers", b: "Pixel") -> "list[Pixel]": ...  # noqa: F821

    assert hints_of(task) == {"b": Pixel, "return": list[Pixel]}


def test_what_cannot_be_stored_is_named():
    loop = []
    loop.append(loop)
    for value, message in ({"a": [range(3)]}, "type range"), (loop, "itself"):
        with pytest.raises(UnstorableValueError, match=message):
            encode(value, 999, "it")


def test_the_limit_counts_bytes():
    assert encode("é" * 4, 10, "it")
    with pytest.raises(ValueTooLargeError, match="12 bytes"):
        encode("é" * 5, 10, "it")


Status = enum.Enum("Status", {"DONE": "done"})
TwinStatus = enum.Enum("Status", {"DONE": "done"}, module="payments")


@dataclass
class Parcel:
    lines: list[str]

    def __post_init__(self):
        self.lines.append("shipping")


def test_classes_of_one_name_are_told_apart():
    pair = TwinStatus.DONE, Status.DONE
    assert round_trip(pair, tuple[TwinStatus, Status]) == pair


def test_post_init_has_its_effect_once():
    assert round_trip(Parcel(["a"]), Parcel).lines == ["a", "shipping"]


def test_an_iterable_can_be_walked_twice():
    assert round_trip([PIXEL], Iterable[Pixel]) == [PIXEL]


def test_a_default_that_was_changed_in_place_outlasts_a_deploy():
    report = create_model("Report", errors=(list[str], []))()
    report.errors.append("bad row")
    today = create_model("Report", errors=(list[str], []), more=(int, 0))
    assert round_trip(report, today).errors == ["bad row"]
