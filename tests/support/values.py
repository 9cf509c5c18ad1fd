from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

SAMPLES = [
    None,
    True,
    -0.5,
    float("inf"),
    10**40,
    "",
    "nul \x00, a lone \udc80, 紬 and 🙂",
    b"\x00\xff",
    datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1),
    datetime(2026, 1, 1, tzinfo=UTC),
    datetime(2026, 1, 1, 12, 0, 0, 1),
    datetime.max.replace(tzinfo=ZoneInfo("America/New_York")),
    time(9, tzinfo=ZoneInfo("Asia/Tokyo")),
    date(2026, 1, 2),
    time(3, 4, 5, 6),
    timedelta(days=-1, microseconds=1),
    Decimal("1.10"),
    UUID(int=7),
    Path("a/b"),
    {1, 2},
    frozenset({(1, "a")}),
    (1, [2, ()]),
    {1: "int", (1, 2): "tuple", None: "none"},
    {"$": ["tuple", [1]]},
    {"__type__": "unknown", "__value__": 1},
]
