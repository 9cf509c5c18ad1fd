"""An outlet on a Redis broker, with a connection of its own.

kombu's path to a queue's list costs three times the round trip. Here kombu words the first message
of a stencil, and the later ones are copies of that with another body, headers and ids. All that a
commit sends to one list goes as one command.
"""

import json
from base64 import b64decode, b64encode
from contextlib import nullcontext, suppress
from typing import Any

import redis
from kombu import Producer

from celery_tsumugi.model.values import dumps
from celery_tsumugi.store.redis_line import Line
from celery_tsumugi.worker.outlets import RETRY, Outlet
from celery_tsumugi.worker.stencils import Stencil


class RedisOutlet(Outlet):
    def __init__(self, connection: Any) -> None:
        super().__init__(None)
        self._connection = connection
        # Lists and messages, as kombu would push them.
        self._pushes: list[tuple[str, str]] = []
        self._firsts: dict[Stencil, tuple[str, dict[str, Any]]] = {}

    def __enter__(self) -> None:
        if self.producer is None:
            self._connect()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pushes, self._pushes = self._pushes, []
        failed = True
        try:
            if error is None:
                self._push(pushes)
                failed = False
        finally:
            if failed:
                # The next connection may lead to another server.
                self.producer = None
                self._connection.collect()

    def repeat(self, stencil: Stencil, body: Any, headers: dict[str, Any]) -> None:
        if stencil not in self._firsts:
            self._send_first(stencil, body, headers)
            return
        key, first = self._firsts[stencil]
        properties, task_id = first["properties"], headers["id"]
        changes = {
            "body": b64encode(dumps(body).encode()).decode(),
            "headers": headers,
            "properties": properties | {"correlation_id": task_id, "delivery_tag": task_id},
        }
        self._pushes.append((key, dumps(first | changes)))

    def close(self) -> None:
        self._connection.release()

    def _send_first(self, stencil: Stencil, body: Any, headers: dict[str, Any]) -> None:
        count = len(self._pushes)
        super().repeat(stencil, body, headers)
        # An exchange's bindings may change, and for a queue that expires kombu pushes by itself.
        if stencil.options["exchange"] or len(self._pushes) != count + 1:
            return
        key, text = self._pushes[-1]
        first = json.loads(text)
        # Not so if it is compressed, signed or in another format: those are left to kombu.
        with suppress(ValueError):
            if json.loads(b64decode(first["body"])) == json.loads(dumps(body)):
                self._firsts[stencil] = key, first

    def _connect(self) -> None:
        self._connection.ensure_connection(**RETRY)
        self._channel = channel = self._connection.default_channel
        self._line = Line(channel.pool)
        with channel.conn_or_acquire() as kept:
            kept.lpush = lambda key, text: self._pushes.append((key, text))
        channel.conn_or_acquire = lambda client=None: nullcontext(client or kept)
        self.producer = Producer(self._connection)

    def _push(self, pushes: list[tuple[str, str]]) -> None:
        lists: dict[str, list[str]] = {}
        for key, text in pushes:
            lists.setdefault(self._channel.global_keyprefix + key, []).append(text)
        for key, texts in lists.items():
            try:
                self._line.call("LPUSH", key, *texts)
            except redis.ConnectionError:
                # It may only have gone stale, and a duplicate does nothing.
                self._line.call("LPUSH", key, *texts)
