"""A transaction in the words that ``transact.lua`` takes, and the script's answer as a reply."""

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
_ARGUMENTS = 2000

# Never holds anything. As the first key of every call, it is what a proxy routes by.
SCRATCH = "scratch"

# Arguments that can go to Redis as one command, by command and key.
Merged = dict[tuple[str, str], list[str]]


def words_of(transaction: Transaction, prefix: str) -> list[str]:
    """What follows the script in ``EVAL``: the number of keys, the keys, and the arguments."""
    hashes, sets, others = _keys(transaction)
    keys = [prefix + key for key in (SCRATCH, *hashes, *sets, *others)]
    words = ["", "", "", str(1 + len(hashes)), str(1 + len(hashes) + len(sets))]
    words.append(str(READ_BYTES) if transaction.may_cut else "inf")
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
    for cell in transaction.counters:
        if cell not in transaction.cells:
            words += prefix + cell.key, cell.field
    words[1] = str(len(words))
    _add_writes(words, transaction, prefix)
    words[2] = str(len(words) + 1)
    for (key, field), (amount, _, alarm, alarm_at) in transaction.counters.items():
        words += "4", "HINCRBY", prefix + key, field, str(amount)
        if alarm:
            words += "alarm", prefix + alarm.key, alarm.name, _number(alarm_at)
    _add_reads(words, transaction, prefix)
    return [str(len(keys)), *keys, *words]


def _keys(transaction: Transaction) -> tuple[set[str], set[str], set[str]]:
    """Those that must be hashes, those that must be sorted sets, and those that may be either."""
    hashes = {cell.key for cell in (*transaction.cells, *transaction.counters)}
    sets = {member.key for member in transaction.members}
    sets.update(score.key for score in transaction.members.values() if isinstance(score, Like))
    sets.update(add.alarm.key for add in transaction.counters.values() if add.alarm)
    others = set(transaction.clears)
    for read in (*transaction.guards, *transaction.reads):
        kind = hashes if isinstance(read, Cell) else others if isinstance(read, Exists) else sets
        kind.add(read.key)
    return hashes, sets, others - hashes - sets


def _number(score: float) -> str:
    if math.isnan(score):
        raise StoreRefusedError("Redis cannot store or compare the score NaN")
    return repr(score)


def _sizes_that_read_as(value: int | None, size: Size) -> tuple[str, str]:
    """The least and the most."""
    if value is None or not size.least <= value <= size.most:
        return "1", "0"
    return "0" if value == size.least else str(value), "inf" if value == size.most else str(value)


def _add_writes(words: list[str], transaction: Transaction, prefix: str) -> None:
    if transaction.frees_space:
        # A full Redis refuses a script at its first write, unless that is a removal.
        words += "3", "HDEL", prefix + SCRATCH, ""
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
            merged["ZADD", key] += _number(score), name
    _flush(words, merged, prefix)
    for (key, field), add in transaction.counters.items():
        if add.start:
            words += "4", "HSETNX", prefix + key, field, str(add.start)
    # Nobody hears it before the script has ended.
    for channel in transaction.notify:
        words += "notify", prefix + channel


def _add_reads(words: list[str], transaction: Transaction, prefix: str) -> None:
    merged: Merged = defaultdict(list)
    for read in transaction.reads:
        # Answers come in the order of the commands, so only neighbours are merged.
        if transaction.may_cut or not isinstance(read, Cell):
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
