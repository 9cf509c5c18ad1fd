"""Encodes a transaction as the arguments of ``transact.lua``, and decodes the script's answer."""

import math
from collections import defaultdict
from collections.abc import Iterable
from hashlib import sha1
from importlib.resources import files
from typing import Any

from celery_tsumugi.errors import StoreRefusedError
from celery_tsumugi.model.transaction import (
    BAND,
    READ_BYTES,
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
_MAX_ARGUMENTS = 2000

# Never holds anything. As the first key of every call, it is what a proxy routes by.
SCRATCH = "scratch"

# Arguments that can go to Redis as one command, by command and key.
Merged = dict[tuple[str, str], list[str]]


def script_arguments(transaction: Transaction, prefix: str) -> list[str]:
    """What follows the script in ``EVAL``: the number of keys, the keys, and the arguments."""
    hashes, sets, others = _keys(transaction)
    keys = [prefix + key for key in (SCRATCH, *hashes, *sets, *others)]
    argv = ["", "", "", str(1 + len(hashes)), str(1 + len(hashes) + len(sets))]
    argv.append(str(READ_BYTES) if transaction.may_cut else "inf")
    for guard, value in transaction.guards.items():
        key = prefix + guard.key
        if isinstance(guard, Cell):
            kind = "no cell" if value is None else "cell"
            argv += kind, key, guard.field, value or ""
        elif isinstance(guard, Member):
            argv += "member", key, guard.name, "" if value is None else repr(value)
        else:
            argv += "size", key, *_sizes_that_read_as(value, guard)
    argv[0] = str(len(argv))
    for cell in transaction.counters:
        if cell not in transaction.cells:
            argv += prefix + cell.key, cell.field
    argv[1] = str(len(argv))
    _add_writes(argv, transaction, prefix)
    argv[2] = str(len(argv) + 1)
    for (key, field), (amount, _, alarm, alarm_at) in transaction.counters.items():
        argv += "4", "HINCRBY", prefix + key, field, str(amount)
        if alarm:
            argv += "alarm", prefix + alarm.key, alarm.name, _number(alarm_at)
    if transaction.reads:
        _add_reads(argv, transaction, prefix)
    return [str(len(keys)), *keys, *argv]


def _keys(transaction: Transaction) -> tuple[set[str], set[str], set[str]]:
    """Those that must be hashes, those that must be sorted sets, and those that may be either."""
    hashes, sets, others = {key for key, _ in transaction.cells}, set(), set(transaction.clears)
    for (key, _), score in transaction.members.items():
        sets.add(key)
        if isinstance(score, Like):
            sets.add(score.key)
    for (key, _), add in transaction.counters.items():
        hashes.add(key)
        if add.alarm:
            sets.add(add.alarm.key)
    for read in (*transaction.guards, *transaction.reads):
        kind = hashes if isinstance(read, Cell) else others if isinstance(read, Exists) else sets
        kind.add(read.key)
    return hashes, sets, others - hashes - sets


def _number(score: float) -> str:
    if math.isnan(score):
        raise StoreRefusedError("Redis cannot store or compare the score NaN")
    return repr(score)


def _sizes_that_read_as(value: int | None, size: Size) -> tuple[str, str]:
    """Returns the least and the most members of a set whose clamped size is ``value``."""
    if value is None or not size.least <= value <= size.most:
        return "1", "0"
    return "0" if value == size.least else str(value), "inf" if value == size.most else str(value)


def _add_writes(argv: list[str], transaction: Transaction, prefix: str) -> None:
    if transaction.frees_space:
        # A full Redis refuses a script at its first write, unless that is a removal.
        argv += "3", "HDEL", prefix + SCRATCH, ""
    for key in transaction.clears:
        argv += "2", "UNLINK", prefix + key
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
            _flush(argv, merged, prefix)
            argv += "next", prefix + key, name, str(score.base), str(score.base + BAND - 1)
        elif isinstance(score, Like):
            _flush(argv, merged, prefix)
            argv += "like", prefix + key, name, prefix + score.key
        else:
            merged["ZADD", key] += _number(score), name
    _flush(argv, merged, prefix)
    for (key, field), add in transaction.counters.items():
        if add.start:
            argv += "4", "HSETNX", prefix + key, field, str(add.start)
    # Subscribers get it only once the script has ended.
    for channel in transaction.notify:
        argv += "notify", prefix + channel


def _add_reads(argv: list[str], transaction: Transaction, prefix: str) -> None:
    merged: Merged = defaultdict(list)
    for read in transaction.reads:
        # Answers come in the order of the commands, so only neighbours are merged.
        if transaction.may_cut or not isinstance(read, Cell):
            _flush(argv, merged, prefix)
            argv += _read_command(read, prefix + read.key)
            continue
        if merged and ("HMGET", read.key) not in merged:
            _flush(argv, merged, prefix)
        merged["HMGET", read.key].append(read.field)
    _flush(argv, merged, prefix)


def _flush(argv: list[str], merged: Merged, prefix: str) -> None:
    for (command, key), arguments in merged.items():
        for first in range(0, len(arguments), _MAX_ARGUMENTS):
            part = arguments[first : first + _MAX_ARGUMENTS]
            argv += str(len(part) + 2), command, prefix + key, *part
    merged.clear()


def _read_command(read: Read, key: str) -> tuple[str, ...]:
    if isinstance(read, Cell):
        return "3", "HGET", key, read.field
    if isinstance(read, Member):
        return "3", "ZSCORE", key, read.name
    if not isinstance(read, Range):
        return "2", "ZCARD" if isinstance(read, Size) else "EXISTS", key
    after, until = f"({_number(read.after)}", _number(read.until)
    page = "WITHSCORES", "LIMIT", "0", str(read.limit)
    if read.descending:
        return "8", "ZREVRANGEBYSCORE", key, until, after, *page
    return "8", "ZRANGEBYSCORE", key, after, until, *page


def parse_reply(transaction: Transaction, answer: list[Any]) -> Reply:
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
