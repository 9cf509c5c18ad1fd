"""The store on Redis: hashes, sorted sets and one Lua script."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha1
from importlib.resources import files
from typing import Any

import redis
from pydantic_core import to_json
from redis.exceptions import (
    MasterDownError,
    NoScriptError,
    OutOfMemoryError,
    ReadOnlyError,
    RedisError,
    ResponseError,
)

from celery_tsumugi.errors import ConfigurationError, StoreUnavailableError
from celery_tsumugi.model.failure import mask_passwords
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
from celery_tsumugi.store.redis_line import Line

_SCRIPT = files(__package__).joinpath("transact.lua").read_text(encoding="utf-8")
_SCRIPT_ID = sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()

_OUTAGES = (
    redis.ConnectionError,
    redis.TimeoutError,
    MasterDownError,
    OutOfMemoryError,
    ReadOnlyError,
)
_KINDS: dict[type, str] = {Cell: "cell", Member: "member", Size: "size", Exists: "exists"}
_PASSING_REFUSALS = ("BUSY", "MISCONF", "NOREPLICAS", "OOM", "READONLY")


class RedisStore:
    def __init__(self, client: redis.Redis, prefix: str) -> None:
        """``client`` must decode responses."""
        self.client = client
        self._prefix = prefix
        self._policy_checked = False
        self._line = Line(client.connection_pool)

    def transact(self, transaction: Transaction) -> Reply:
        arguments = self._arguments(transaction)
        try:
            if not self._policy_checked:
                self._refuse_eviction()
            try:
                answer = self._line.call("EVALSHA", _SCRIPT_ID, 0, *arguments)
            except NoScriptError:
                answer = self._line.call("EVAL", _SCRIPT, 0, *arguments)
        except RedisError as error:
            if not isinstance(error, _OUTAGES) and not str(error).startswith(_PASSING_REFUSALS):
                raise
            if isinstance(error, ReadOnlyError):
                # After a failover our connections lead to a replica.
                self._line.release()
                self.client.connection_pool.disconnect(inuse_connections=False)
            raise StoreUnavailableError(f"Redis: {mask_passwords(str(error))}") from error
        committed, (seconds, micros), values, totals = answer
        asked: Iterable[Read] = transaction.reads if committed else transaction.guards
        now = int(seconds) + int(micros) / 1e6
        return Reply(bool(committed), now, list(map(_answer, asked, values)), totals)

    @contextmanager
    def listen(self, channel: str) -> Iterator[Callable[[float], object]]:
        def wait(seconds: float) -> None:
            try:
                # The confirmation of the subscription also ends a wait, so none is missed.
                if not subscription.subscribed:
                    subscription.subscribe(self._prefix + channel)
                subscription.get_message(timeout=seconds)
            except RedisError:
                time.sleep(min(seconds, 0.2))

        with self.client.pubsub() as subscription:
            yield wait

    def describe(self) -> tuple[str, dict[str, str | None]]:
        info: dict[str, Any] = {}
        config: dict[Any, Any] = {}
        try:
            # Hosted services often hide CONFIG, and some hide INFO.
            with suppress(ResponseError):
                info = self.client.info()
            with suppress(ResponseError):
                config = self.client.config_get("appendfsync")
        except RedisError as error:
            raise StoreUnavailableError(f"Redis: {mask_passwords(str(error))}") from error
        return "Redis", {
            "maxmemory-policy": info.get("maxmemory_policy"),
            "appendonly": {0: "no", 1: "yes"}.get(info.get("aof_enabled", -1)),
            "appendfsync": config.get("appendfsync"),
        }

    def close(self) -> None:
        self._line.release()
        self.client.connection_pool.disconnect()

    def _refuse_eviction(self) -> None:
        # Some hosted services hide INFO.
        with suppress(ResponseError):
            policy = str(self.client.info("memory").get("maxmemory_policy", ""))
            if policy.startswith("allkeys-"):
                raise ConfigurationError(
                    f"this Redis has maxmemory-policy {policy}, so it may evict the state of "
                    "live runs. Set maxmemory-policy to noeviction or a volatile-* policy, or "
                    "point tsumugi_store_url at another store."
                )
        self._policy_checked = True

    def _arguments(self, transaction: Transaction) -> list[str | bytes]:
        arguments: list[str | bytes] = [self._prefix, ""]

        def position(text: str | None) -> int | bool:
            if text is None:
                return False
            arguments.append(text)
            return len(arguments)

        guards = [
            (_question(guard), position(value) if type(guard) is Cell else _number(value))
            for guard, value in transaction.guards.items()
        ]
        cells = [(*cell, position(text)) for cell, text in transaction.cells.items()]
        members = [(*member, *_placing(score)) for member, score in transaction.members.items()]
        counters = [
            (*cell, add.amount, add.start, *((*add.alarm, repr(add.alarm_at)) if add.alarm else ()))
            for cell, add in transaction.counters.items()
        ]
        reads = list(map(_question, transaction.reads))
        plan = [guards, transaction.clears, cells, members, counters, transaction.notify, reads]
        arguments[1] = to_json(plan)
        return arguments


def _number(value: float | None) -> str | bool:
    return False if value is None else repr(value)


def _placing(score: float | Next | Like | None) -> tuple[str, ...]:
    if score is None:
        return ("remove",)
    if isinstance(score, Next):
        return "next", str(score.base), str(score.base + BAND - 1)
    if isinstance(score, Like):
        return "like", score.key
    return "score", repr(score)


def _question(read: Read) -> tuple[Any, ...]:
    if type(read) is not Range:
        return _KINDS[type(read)], *read
    key, limit, after, until, descending = read
    if descending:
        return "range", key, "ZREVRANGEBYSCORE", repr(until), f"({after!r}", limit
    return "range", key, "ZRANGEBYSCORE", f"({after!r}", repr(until), limit


def _answer(read: Read, value: Any) -> Any:
    kind = type(read)
    if kind is Member:
        return None if value is None else float(value)
    if kind is Range:
        return list(zip(value[::2], map(float, value[1::2]), strict=True))
    return bool(value) if kind is Exists else value
