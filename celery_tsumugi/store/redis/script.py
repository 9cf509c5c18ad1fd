"""Encodes a transaction as the arguments of ``transact.lua``, and decodes the script's answer."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from hashlib import sha1
from importlib.resources import files
from typing import Any

from celery_tsumugi.errors import StoreRefusedError
from celery_tsumugi.model.transaction import (
    BAND,
    ONLY_CELLS,
    READ_BYTES,
    Add,
    Cell,
    Exists,
    Guard,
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

# The arguments that can go to Redis as one command, by command and key.
Merged = dict[tuple[str, str], list[str]]


def script_arguments(transaction: Transaction, prefix: str) -> list[str]:
    """What follows the script in ``EVAL``: the number of keys, the keys, and the arguments."""
    call = _Call(prefix)
    argv = call.argv
    call.guard(transaction.guards)
    last_guard = len(argv)
    for cell in transaction.counters:
        if cell not in transaction.cells:
            argv += prefix + cell[0], cell[1]
    last_counter = len(argv)
    call.write(transaction)
    first_answer = len(argv) + 1
    if transaction.counters:
        call.count(transaction.counters)
    if transaction.reads:
        call.read(transaction.reads, one_by_one=transaction.may_cut)
    keys = [prefix + SCRATCH, *call.hashes, *call.sets]
    last_hash, last_set = 1 + len(call.hashes), len(keys)
    if call.others:
        keys += call.others - call.hashes - call.sets
    argv[:5] = map(str, (last_guard, last_counter, first_answer, last_hash, last_set))
    argv[5] = str(READ_BYTES) if transaction.may_cut else "inf"
    return [str(len(keys)), *keys, *argv]


class _Call:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.argv = [""] * 6
        # The keys that must be hashes, that must be sorted sets, and that may be either.
        self.hashes: set[str] = set()
        self.sets: set[str] = set()
        self.others: set[str] = set()

    def guard(self, guards: Mapping[Guard, Any]) -> None:
        argv = self.argv
        for guard, value in guards.items():
            key = self._prefix + guard[0]
            if type(guard) is Cell:
                self.hashes.add(key)
                argv += "no cell" if value is None else "cell", key, guard[1], value or ""
                continue
            self.sets.add(key)
            if type(guard) is Member:
                argv += "member", key, guard[1], "" if value is None else repr(value)
            elif type(guard) is Size:
                argv += "size", key, *_sizes_that_read_as(value, guard)

    def write(self, transaction: Transaction) -> None:
        argv, prefix = self.argv, self._prefix
        if transaction.frees_space:
            # A full Redis refuses a script at its first write, unless that is a removal.
            argv += "3", "HDEL", prefix + SCRATCH, ""
        for key in transaction.clears:
            self.others.add(prefix + key)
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
            elif isinstance(score, tuple):
                self._flush(merged)
                self._place(prefix + key, name, score)
            else:
                merged["ZADD", key] += _number(score), name
        self._flush(merged)
        for (key, field), add in transaction.counters.items():
            if add.start:
                argv += "4", "HSETNX", prefix + key, field, str(add.start)
        # Subscribers get it only once the script has ended.
        for channel in transaction.notify:
            argv += "notify", prefix + channel

    def count(self, counters: Mapping[Cell, Add]) -> None:
        argv, prefix = self.argv, self._prefix
        for (key, field), (amount, _, alarm, alarm_at) in counters.items():
            self.hashes.add(key := prefix + key)
            argv += "4", "HINCRBY", key, field, str(amount)
            if alarm:
                self.sets.add(key := prefix + alarm.key)
                argv += "alarm", key, alarm.name, _number(alarm_at)

    def read(self, reads: Iterable[Read], *, one_by_one: bool) -> None:
        argv = self.argv
        # Answers come in the order of the commands, so only neighbours are merged.
        last_key, length_at = None, 0
        for read in reads:
            key = self._prefix + read[0]
            if type(read) is not Cell or one_by_one:
                kind = type(read)
                keys = self.hashes if kind is Cell else self.others if kind is Exists else self.sets
                keys.add(key)
                argv += _read_command(read, key)
                last_key = None
            elif key == last_key and (length := len(argv) - length_at) < _MAX_ARGUMENTS:
                argv[length_at] = str(length)
                argv.append(read[1])
            else:
                self.hashes.add(key)
                last_key, length_at = key, len(argv)
                argv += "3", "HMGET", key, read[1]

    def _place(self, key: str, name: str, score: Next | Like) -> None:
        self.sets.add(key)
        if isinstance(score, Next):
            self.argv += "next", key, name, str(score.base), str(score.base + BAND - 1)
        else:
            self.sets.add(self._prefix + score.key)
            self.argv += "like", key, name, self._prefix + score.key

    def _flush(self, merged: Merged) -> None:
        argv = self.argv
        for (command, key), arguments in merged.items():
            (self.hashes if command[0] == "H" else self.sets).add(key := self._prefix + key)
            while arguments:
                part, arguments = arguments[:_MAX_ARGUMENTS], arguments[_MAX_ARGUMENTS:]
                argv += str(len(part) + 2), command, key
                argv += part
        merged.clear()


def _number(score: float) -> str:
    if math.isnan(score):
        raise StoreRefusedError("Redis cannot store or compare the score NaN")
    return repr(score)


def _sizes_that_read_as(value: int | None, size: Size) -> tuple[str, str]:
    """Returns the least and the most members of a set whose clamped size is ``value``."""
    if value is None or not size.least <= value <= size.most:
        return "1", "0"
    return "0" if value == size.least else str(value), "inf" if value == size.most else str(value)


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
    values = found[counted:]
    if not ONLY_CELLS.issuperset(map(type, asked)):
        values = list(map(_value, asked, values))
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
