"""Commands straight on a Redis connection.

The client's own path would cost as much as the round trip itself. It may also repeat a command
whose reply was lost, which the scheduler must get to know of.
"""

import os
import time
from collections import deque
from typing import Any

from hiredis import pack_command
from redis import ConnectionPool, ResponseError

# A connection that was used this lately needs none of the pool's checks.
_WARM = 0.5


class Line:
    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        # Each with its process and the time of its last use.
        self._kept: deque[tuple[Any, int, float]] = deque()

    def call(self, *command: Any) -> Any:
        connection = self._pop(_WARM) or self._pool.get_connection()
        try:
            connection.send_packed_command([pack_command(command)], check_health=False)
            answer = connection.read_response()
        except BaseException as error:
            if not isinstance(error, ResponseError):
                # A time limit may have struck between the command and its answer.
                connection.disconnect()
            self._pool.release(connection)
            raise
        self._kept.append((connection, os.getpid(), time.monotonic()))
        return answer

    def release(self) -> None:
        """Hands all connections back to the pool."""
        self._pop(warm=0)

    def _pop(self, warm: float) -> Any:
        """A warm connection, if there is one. Colder ones go back to the pool."""
        while True:
            try:
                connection, pid, used_at = self._kept.pop()
            except IndexError:
                return None
            if pid != os.getpid():
                continue
            if time.monotonic() - used_at < warm:
                return connection
            self._pool.release(connection)
