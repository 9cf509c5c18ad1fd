"""The store on Redis: hashes, sorted sets and one Lua script."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import redis
from redis.exceptions import (
    MasterDownError,
    NoPermissionError,
    NoScriptError,
    OutOfMemoryError,
    ReadOnlyError,
    RedisError,
    ResponseError,
)

from celery_tsumugi.errors import ConfigurationError, StoreUnavailableError
from celery_tsumugi.model.failure import mask_passwords
from celery_tsumugi.model.transaction import Reply, Transaction
from celery_tsumugi.store.redis_line import Line
from celery_tsumugi.store.redis_script import SCRIPT, SCRIPT_ID, reply_to, words_of

_OUTAGES = (
    redis.ConnectionError,
    redis.TimeoutError,
    MasterDownError,
    OutOfMemoryError,
    ReadOnlyError,
)
_PASSING_REFUSALS = ("BUSY", "MISCONF", "NOREPLICAS", "OOM", "READONLY")


class RedisStore:
    def __init__(self, client: redis.Redis, prefix: str) -> None:
        """``client`` must decode responses."""
        self.client = client
        self._prefix = prefix
        self._policy_checked = False
        self._line = Line(client.connection_pool)

    def transact(self, transaction: Transaction) -> Reply:
        words = words_of(transaction, self._prefix)
        try:
            if not self._policy_checked:
                self._refuse_eviction()
            try:
                answer = self._line.call("EVALSHA", SCRIPT_ID, "0", *words)
            except NoScriptError:
                answer = self._line.call("EVAL", SCRIPT, "0", *words)
        except RedisError as error:
            if isinstance(error, NoPermissionError) or "DB index" in str(error):
                raise ConfigurationError(
                    f"Redis refuses: {error}. Name a database that exists, and a user who may "
                    "run scripts, in the store's URL."
                ) from error
            if not isinstance(error, _OUTAGES) and not str(error).startswith(_PASSING_REFUSALS):
                raise
            if isinstance(error, ReadOnlyError):
                # After a failover our connections lead to a replica.
                self._line.release()
                self.client.connection_pool.disconnect(inuse_connections=False)
            raise StoreUnavailableError(f"Redis: {mask_passwords(str(error))}") from error
        return reply_to(transaction, answer)

    def listen(self, channel: str) -> AbstractContextManager[Callable[[float], object]]:
        return self._line.listen(self._prefix + channel)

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
