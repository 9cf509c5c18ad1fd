"""Sorts the errors of Redis into the three that a store may raise."""

import re

from redis import exceptions

from celery_tsumugi.errors import (
    ConfigurationError,
    StoreRefusedError,
    StoreUnavailableError,
    TsumugiError,
)
from celery_tsumugi.model.failure import mask_passwords

# Redis 6 puts a prefix before an error that arises in a script, so these are searched for.
_TRANSIENT = re.compile(r"\b(OOM|READONLY|MISCONF|NOREPLICAS|MASTERDOWN|BUSY|Script killed)\b")
_FORBIDDEN = re.compile(
    r"NOPERM|user executing the script|ACL failure|DB index|SELECT is not allowed"
    r"|(unknown|unsupported) (redis )?command",
    re.IGNORECASE,
)
_PERMANENT = re.compile(r"user_script|Protocol error|too (large|big)|size exceed", re.IGNORECASE)


def translate(error: exceptions.RedisError) -> TsumugiError:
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
