"""What a worker mends in kombu's transports."""

from functools import cache
from typing import Any

from celery import Celery

# kombu polls an SQL broker once a second, and has no option for it that works.
_SQLITE_POLL = 0.02


def mend(app: Celery) -> None:
    _survive_lost_redis()
    if str(app.conf.broker_read_url).startswith(("sqla+sqlite:", "sqlalchemy+sqlite:")):
        from kombu.transport.sqlalchemy import Transport

        Transport.polling_interval = _SQLITE_POLL


@cache
def _survive_lost_redis() -> None:
    """Celery 5.7 collects a lost connection and then closes it.

    Errors can cut the collecting short and leave a channel open. kombu then restores that one's
    messages through the client that it has dropped, and the ``AttributeError`` ends the worker.
    Skipping the restore leaves them where one that failed in the outage would.
    """
    from kombu.transport.redis import QoS

    restore = QoS.restore_unacked

    def restore_unless_collected(self: Any, client: Any = None) -> None:
        transport = self.channel.connection
        if transport is None or transport.client is not None:
            restore(self, client)

    QoS.restore_unacked = restore_unless_collected
