"""A transaction in the words that ``transact.lua`` takes, and the script's answer as a reply."""

from collections import defaultdict
from collections.abc import Iterable
from hashlib import sha1
from importlib.resources import files
from typing import Any

from celery_tsumugi.model.transaction import (
    BAND,
    Cell,
    Exists,
    Like,
    Member,
    Next,
    Range,
    Read,
    Reply,
    Size,
    Transaction,
)

SCRIPT = files(__package__).joinpath("transact.lua").read_text(encoding="utf-8")
SCRIPT_ID = sha1(SCRIPT.encode(), usedforsecurity=False).hexdigest()

# Lua's stack bounds a call's arguments. Even, so that pairs stay together.
_ARGUMENTS = 2000

# Arguments that can go to Redis as one command, by command and key.
Merged = dict[tuple[str, str], list[str]]


def words_of(transaction: Transaction, prefix: str) -> list[str]:
    words = ["", ""]
    for guard, value in transaction.guards.items():
        key = prefix + guard.key
        if isinstance(guard, Cell):
            kind = "no cell" if value is None else "cell"
            words += kind, key, guard.field, value or ""
        elif isinstance(guard, Member):
            words += "member", key, guard.name, "" if value is None else repr(value)
        else:
            words += "size", key, *_sizes_that_read_as(value, guard)
    words[0] = str(len(words))
    _add_writes(words, transaction, prefix)
    words[1] = str(len(words) + 1)
    for (key, field), (amount, _, alarm, alarm_at) in transaction.counters.items():
        words += "4", "HINCRBY", prefix + key, field, str(amount)
        if alarm:
            words += "alarm", prefix + alarm.key, alarm.name, repr(alarm_at)
    _add_reads(words, transaction.reads, prefix)
    return words


def _sizes_that_read_as(value: int | None, size: Size) -> tuple[str, str]:
    """The least and the most."""
    if value is None or not size.least <= value <= size.most:
        return "1", "0"
    return "0" if value == size.least else str(value), "inf" if value == size.most else str(value)


def _add_writes(words: list[str], transaction: Transaction, prefix: str) -> None:
    for key in transaction.clears:
        words += "2", "UNLINK", prefix + key
    merged: Merged = defaultdict(list)
    for (key, field), text in transaction.cells.items():
        if text is None:
            merged["HDEL", key].append(field)
        else:
            merged["HSET", key] += field, text
    for (key, name), score in transaction.members.items():
        if score is None:
            merged["ZREM", key].append(name)
        elif isinstance(score, Next):
            _flush(words, merged, prefix)
            words += "next", prefix + key, name, str(score.base), str(score.base + BAND - 1)
        elif isinstance(score, Like):
            _flush(words, merged, prefix)
            words += "like", prefix + key, name, prefix + score.key
        else:
            merged["ZADD", key] += repr(score), name
    _flush(words, merged, prefix)
    for (key, field), add in transaction.counters.items():
        if add.start:
            words += "4", "HSETNX", prefix + key, field, str(add.start)
    # Nobody hears it before the script has ended.
    for channel in transaction.notify:
        words += "3", "PUBLISH", prefix + channel, ""


def _add_reads(words: list[str], reads: Iterable[Read], prefix: str) -> None:
    merged: Merged = defaultdict(list)
    for read in reads:
        # Answers come in the order of the commands, so only neighbours are merged.
        if not isinstance(read, Cell):
            _flush(words, merged, prefix)
            words += _reading(read, prefix + read.key)
            continue
        if ("HMGET", read.key) not in merged:
            _flush(words, merged, prefix)
        merged["HMGET", read.key].append(read.field)
    _flush(words, merged, prefix)


def _flush(words: list[str], merged: Merged, prefix: str) -> None:
    for (command, key), arguments in merged.items():
        for first in range(0, len(arguments), _ARGUMENTS):
            part = arguments[first : first + _ARGUMENTS]
            words += str(len(part) + 2), command, prefix + key, *part
    merged.clear()


def _reading(read: Read, key: str) -> tuple[str, ...]:
    if isinstance(read, Member):
        return "3", "ZSCORE", key, read.name
    if not isinstance(read, Range):
        return "2", "ZCARD" if isinstance(read, Size) else "EXISTS", key
    after, until = f"({read.after!r}", repr(read.until)
    page = "WITHSCORES", "LIMIT", "0", str(read.limit)
    if read.descending:
        return "8", "ZREVRANGEBYSCORE", key, until, after, *page
    return "8", "ZRANGEBYSCORE", key, after, until, *page


def reply_to(transaction: Transaction, answer: list[Any]) -> Reply:
    committed, seconds, micros, *found = answer
    counted = len(transaction.counters) if committed else 0
    asked: Iterable[Read] = transaction.reads if committed else transaction.guards
    values = list(map(_value, asked, found[counted:]))
    return Reply(bool(committed), int(seconds) + int(micros) / 1e6, values, found[:counted])


def _value(read: Read, found: Any) -> Any:
    if isinstance(read, Cell) or found is None:
        return found
    if isinstance(read, Member):
        return float(found)
    if isinstance(read, Size):
        return max(read.least, min(read.most, found))
    if isinstance(read, Exists):
        return bool(found)
    return list(zip(found[::2], map(float, found[1::2]), strict=True))
