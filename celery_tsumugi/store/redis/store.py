"""Implements the store on Redis. A transaction is one call of the script ``transact.lua``."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import redis
from redis import exceptions
from redis.exceptions import NoScriptError, RedisError

from celery_tsumugi.errors import (
    ConfigurationError,
    StoreRefusedError,
    StoreUnavailableError,
    TsumugiError,
)
from celery_tsumugi.model.failure import mask_passwords
from celery_tsumugi.model.transaction import Reply, Transaction
from celery_tsumugi.store.redis.connections import Connections
from celery_tsumugi.store.redis.script import (
    SCRATCH,
    SCRIPT,
    SCRIPT_ID,
    parse_reply,
    script_arguments,
)
from celery_tsumugi.store.waiting import in_time

# As a script with a key, it reaches the right server behind a proxy. Some services hide INFO.
_INFO = "local info = redis.pcall('INFO', ARGV[1]) return type(info) == 'string' and info or ''"
# Redis 6 puts a prefix before an error that arises in a script, so these are searched for.
_TRANSIENT = re.compile(r"\b(OOM|READONLY|MISCONF|NOREPLICAS|MASTERDOWN|BUSY|Script killed)\b")
_FORBIDDEN = re.compile(
    r"NOPERM|user executing the script|ACL failure|DB index|SELECT is not allowed"
    r"|(unknown|unsupported) (redis )?command",
    re.IGNORECASE,
)
_PERMANENT = re.compile(r"user_script|Protocol error|too (large|big)|size exceed", re.IGNORECASE)


class RedisStore:
    def __init__(self, client: redis.Redis, prefix: str) -> None:
        """``client`` must decode responses."""
        self.client = client
        self._prefix = prefix
        self._policy_checked = False
        self._connections = Connections(client.connection_pool)

    def transact(self, transaction: Transaction) -> Reply:
        answer = in_time(self._call, script_arguments(transaction, self._prefix))
        return parse_reply(transaction, answer)

    def listen(self, channel: str) -> AbstractContextManager[Callable[[float], object]]:
        return self._connections.listen(self._prefix + channel)

    def describe(self) -> tuple[str, dict[str, str | None]]:
        config: dict[Any, Any] = {}
        try:
            memory, persistence = self._info("memory"), self._info("persistence")
        except RedisError as error:
            raise translate(error) from error
        # Hosted services often hide CONFIG, and a proxy may hang up on it.
        with suppress(RedisError):
            config = self.client.config_get("appendfsync")
        return "Redis", {
            "maxmemory-policy": memory.get("maxmemory_policy"),
            "appendonly": {"0": "no", "1": "yes"}.get(persistence.get("aof_enabled", "")),
            "appendfsync": config.get("appendfsync"),
        }

    def close(self) -> None:
        self._connections.release()
        self.client.connection_pool.disconnect()

    def _call(self, arguments: list[str]) -> Any:
        try:
            if not self._policy_checked:
                self._refuse_eviction()
            try:
                return self._connections.call("EVALSHA", SCRIPT_ID, *arguments)
            except NoScriptError:
                return self._connections.call("EVAL", SCRIPT, *arguments)
        except RedisError as error:
            if is_from_replica(error) or isinstance(error, redis.TimeoutError):
                # Our other connections lead to the same replica, or to the same silent server.
                self._connections.release()
                self.client.connection_pool.disconnect(inuse_connections=False)
            raise translate(error) from error

    def _info(self, section: str) -> dict[str, str]:
        text = self._connections.call("EVAL", _INFO, "1", self._prefix + SCRATCH, section)
        return dict(line.split(":", 1) for line in text.splitlines() if ":" in line)

    def _refuse_eviction(self) -> None:
        if (policy := self._info("memory").get("maxmemory_policy", "")).startswith("allkeys-"):
            raise ConfigurationError(
                f"this Redis has maxmemory-policy {policy}, so it may evict the state of "
                "live runs. Set maxmemory-policy to noeviction or a volatile-* policy, or "
                "point tsumugi_store_url at another store."
            )
        self._policy_checked = True


def translate(error: exceptions.RedisError) -> TsumugiError:
    """Sorts it into one of the three errors that a store may raise."""
    text = mask_passwords(str(error))
    if text.startswith("FOREIGN "):
        return StoreRefusedError(
            f"the Redis key {text.removeprefix('FOREIGN ')!r} holds something that celery-tsumugi "
            "did not write. Delete it, and keep other programs away from this prefix."
        )
    # Older versions of redis-py have classes for a cluster's errors only in their cluster client.
    if text.startswith("MOVED "):
        error = exceptions.MovedError(text.removeprefix("MOVED "))
    if isinstance(error, exceptions.MovedError):
        return ConfigurationError(
            "this Redis is a node of a cluster, and the keys of this tsumugi_namespace belong to "
            f"the node {error.host}:{error.port}. Redirections are not followed: point "
            "tsumugi_store_url at that node, at a proxy for the cluster, or at a plain Redis."
        )
    if isinstance(error, exceptions.ClusterCrossSlotError) or text.startswith("CROSSSLOT "):
        return ConfigurationError(
            "this Redis cluster spreads the keys of one namespace over several slots. "
            "Take the empty braces out of global_keyprefix."
        )
    if isinstance(error, exceptions.AuthenticationError):
        return ConfigurationError(
            f"Redis refuses: {text} Check the user and the password in the store's URL."
        )
    if isinstance(error, exceptions.NoPermissionError) or _FORBIDDEN.search(text):
        return ConfigurationError(
            f"Redis refuses: {text}. Name a database that exists, and a user who may run scripts, "
            "in the store's URL. The user needs +@scripting +@hash +@sortedset +exists +unlink "
            "+time, on all keys that match *tsumugi:*."
        )
    # Those that the client knows by their code have classes of their own, and may all pass.
    is_unknown = type(error) is exceptions.ResponseError and not _TRANSIENT.search(text)
    if is_unknown and _PERMANENT.search(text):
        return StoreRefusedError(f"Redis cannot take this change: {text}")
    return StoreUnavailableError(f"Redis: {text}")


def is_from_replica(error: exceptions.RedisError) -> bool:
    return isinstance(error, exceptions.ReadOnlyError) or "READONLY" in str(error)
