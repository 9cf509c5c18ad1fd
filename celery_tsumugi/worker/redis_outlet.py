"""An outlet on a Redis broker, with a connection of its own.

kombu's path to a queue's list costs three times the round trip. Here kombu words the first message
of a stencil, and the later ones are copies of that with another body, headers and ids. All that a
commit sends to one list goes as one command.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import redis
from kombu import Producer

from celery_tsumugi.model.values import dumps
from celery_tsumugi.store.redis_line import Line
from celery_tsumugi.worker.outlets import RETRY, Outlet
from celery_tsumugi.worker.stencils import Stencil, is_unpatched


class RedisOutlet(Outlet):
    def __init__(self, connection: Any) -> None:
        super().__init__(None)
        self._connection = connection
        self._channel: Any = None
        self._is_batch = False
        # Lists and messages that wait to be pushed.
        self._pushes: list[tuple[str, str]] = []
        # None for a stencil whose messages cannot be copied.
        self._firsts: dict[Stencil, tuple[str, dict[str, Any]] | None] = {}

    @contextmanager
    def open(self, is_batch: bool) -> Iterator[Outlet]:
        self._is_batch, self._pushes = is_batch, []
        try:
            # kombu closes it when it reconnects by itself, perhaps to another server.
            if self._channel is None or self._channel.closed:
                self._connect()
            yield self
            self._flush()
        except BaseException:
            self._disconnect()
            raise

    def publish(self, body: Any, options: dict[str, Any]) -> None:
        super().publish(body, options)
        if not self._is_batch:
            # Celery's `after_task_publish` comes next.
            self._flush()

    def repeat(self, stencil: Stencil, body: Any, headers: dict[str, Any]) -> None:
        if stencil not in self._firsts:
            self._send_first(stencil, body, headers)
        elif original := self._firsts[stencil]:
            self._copy(*original, body, headers)
        else:
            super().repeat(stencil, body, headers)

    def close(self) -> None:
        self._connection.release()

    def _copy(self, key: str, first: dict[str, Any], body: Any, headers: dict[str, Any]) -> None:
        ids = dict.fromkeys(("correlation_id", "delivery_tag"), headers["id"])
        changes = {
            "body": b64encode(dumps(body).encode()).decode(),
            "headers": headers,
            "properties": first["properties"] | ids,
        }
        self._pushes.append((key, dumps(first | changes)))

    def _send_first(self, stencil: Stencil, body: Any, headers: dict[str, Any]) -> None:
        count = len(self._pushes)
        super().publish(body, stencil.options_with(headers))
        # An exchange's bindings may change, and for a queue that expires kombu pushes by itself.
        if not stencil.options["exchange"] and len(self._pushes) == count + 1:
            key, text = self._pushes[-1]
            first = json.loads(text)
            self._firsts[stencil] = (key, first) if _can_copy(first, body, headers) else None

    def _connect(self) -> None:
        self._connection.ensure_connection(**RETRY)
        channel = self._connection.default_channel
        # kombu would make a client for each message. This one only notes what is to be pushed.
        with channel.conn_or_acquire() as noting:
            noting.lpush = lambda key, text: self._pushes.append((key, text))
        channel.conn_or_acquire = lambda client=None: nullcontext(client or noting)
        self._line, self.producer = Line(channel.pool), Producer(self._connection)
        self._channel = channel

    def _disconnect(self) -> None:
        self._channel = None
        self._connection.collect()

    def _flush(self) -> None:
        lists: dict[str, list[str]] = {}
        for key, text in self._pushes:
            lists.setdefault(self._channel.global_keyprefix + key, []).append(text)
        self._pushes = []
        for key, texts in lists.items():
            try:
                self._line.call("LPUSH", key, *texts)
            except (redis.ConnectionError, redis.TimeoutError):
                # A duplicate does nothing.
                self._disconnect()
                self._connect()
                self._line.call("LPUSH", key, *texts)


def _can_copy(first: dict[str, Any], body: Any, headers: dict[str, Any]) -> bool:
    """Not if it is compressed, signed or more than plain JSON, or if someone watches kombu."""
    if not all(is_unpatched(method, "kombu.") for method in (Producer.publish, Producer._publish)):
        return False
    try:
        theirs = [json.loads(b64decode(first["body"])), first["headers"]]
        return bool(theirs == json.loads(dumps([body, headers])))
    except (TypeError, ValueError):
        return False
