"""Keeps a crash of Celery's own from ending workers whose Redis broker is restarted.

After a lost connection Celery 5.7 collects it and then closes it. If the channel is still open by
then, kombu restores its messages through the client that it has dropped, and the AttributeError
ends the worker. Skipping that leaves them where a restore during the outage would.
"""

from kombu.transport.redis import QoS

_restore = QoS.restore_unacked


def _restore_unless_collected(self, client=None):
    transport = self.channel.connection
    if transport is None or transport.client is not None:
        _restore(self, client)


QoS.restore_unacked = _restore_unless_collected
