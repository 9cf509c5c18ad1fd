import json
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel, Field, PostgresDsn, RootModel, SecretBytes, SecretStr

from celery_tsumugi import FanOut, RunState
from celery_tsumugi.plain import MASK, plain


class Login(BaseModel, extra="allow"):
    password: SecretStr
    dsn: PostgresDsn
    pin: int = Field(exclude=True)


@dataclass
class Box:
    content: object


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ((None, True, 0, 1.5, "é\0"), [None, True, 0, 1.5, "é\0"]),
        ([float("nan"), 2**4000, "\ud800"], ["nan", hex(2**4000), "\\ud800"]),
        (datetime(2026, 1, 2, tzinfo=UTC), "2026-01-02T00:00:00Z"),
        ([timedelta(minutes=1), Decimal("0.10"), Path("a"), b"\xff"], [60, "0.10", "a", "/w=="]),
        (
            {1: {"b", 2}, (1, 2): 0, date(2026, 1, 2): 0},
            {"1": ["b", 2], "[1, 2]": 0, "2026-01-02": 0},
        ),
        ({RunState.FAILED: RootModel[list[int]]([1])}, {"FAILED": [1]}),
        (Box({SecretStr("a"): [SecretBytes(b"b")]}), {"content": {MASK: [MASK]}}),
        ({"redis://:pw@a": "see amqp://me:p@ss@b/c"}, {"redis://:***@a": "see amqp://me:***@b/c"}),
        (
            Login(password="a", dsn="postgres://me:pw@db/shop", pin=1, more=SecretStr("b")),
            {"password": MASK, "dsn": "postgres://me:***@db/shop", "pin": MASK, "more": MASK},
        ),
        (
            FanOut(1, 1, 0, {"0": SecretStr("a")}),
            {
                "total": 1,
                "succeeded": 1,
                "failed": 0,
                "cancelled": 0,
                "results": {"0": MASK},
                "errors": {},
            },
        ),
    ],
)
def test_values_become_json_without_secrets(value, expected):
    text = json.dumps(plain(value), allow_nan=False, ensure_ascii=False)
    assert json.loads(text.encode()) == expected


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("redis://:pw@h/0 and amqp://u:p@ss@h//", "redis://:***@h/0 and amqp://u:***@h//"),
        ("postgresql://u:a/b@h/db?x=1&password=pw&y", "postgresql://u:***@h/db?x=1&password=***&y"),
        ("host=h password=pw user=u", "host=h password=*** user=u"),
        ("redis://:12345@h/a@b", "redis://:***@h/a@b"),
        ("https://shop.example:8443?to=ann@example.com", None),
        ("http://[::1]:80/a@b", None),
        ('{"u":"http://h:80","m":"a@b.c"}', None),
    ],
)
def test_only_passwords_are_masked_in_urls(text, shown):
    assert plain(text) == (shown or text)


def test_a_secret_fields_plain_default_is_masked_everywhere(memory_rig):
    class Login(BaseModel, strict=True):
        day: date
        password: SecretStr = "hunter2"

    @memory_rig.workflow
    def login(i: Login, step):
        return i

    run = login.start({"day": "2026-01-02"})
    memory_rig.drain()
    shown = str(plain([run.status(), run.node("main"), login.input_schema()]))
    assert ("2026-01-02" in shown, "hunter2" in shown) == (True, False)
