"""Has a node's message sent again when this worker has discarded it for lack of its task.

During a deploy, old and new workers consume one queue, and only the new ones have a new task.
The node's timer would find the message lost too, but only after more than a lease.
"""

from contextlib import suppress
from functools import partial
from typing import Any

from kombu.utils.functional import LRUCache

from celery_tsumugi.broker import message_format
from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.worker.requests import hosts

# The pause before the message is sent again. It grows, since this worker gets every copy while
# those that have the task are busy.
_FIRST_PAUSE, _PAUSE_GROWTH = 0.05, 1.5
# The next pause, by dispatch id.
_pauses = LRUCache(10_000)


def on_task_unknown(sender: Any, message: Any, **_: Any) -> None:
    kwargs = None
    # The message may be anybody's, in any format.
    with suppress(Exception):
        kwargs = message.decode()[1]
    if kwargs and message_format.is_node(kwargs) and (host := hosts.get(sender.hostname)):
        entries = message_format.entries(kwargs)
        pause = _pauses.get(entries[0].dispatch_id, _FIRST_PAUSE)
        _pauses[entries[0].dispatch_id] = min(
            pause * _PAUSE_GROWTH, host.runtime.scheduler.settings.lease / 2
        )
        sender.timer.call_after(pause, host.report, (partial(delivery.discarded, entries=entries),))
