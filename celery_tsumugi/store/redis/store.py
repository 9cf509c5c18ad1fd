"""Implements the store on Redis. A transaction is one call of the script ``transact.lua``."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import redis
from redis.exceptions import NoScriptError, RedisError

from celery_tsumugi.errors import ConfigurationError
from celery_tsumugi.model.transaction import Reply, Transaction
from celery_tsumugi.store.redis.connections import Connections
from celery_tsumugi.store.redis.errors import is_from_replica, translate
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
