"""Says which nodes may do without a message of their own, and how many share one.

Children share messages by their fan-out's `batch`, or else if their task has lately been short.
The process that gets such a message runs them in turn, and hands back what it has no time for.
"""

from celery_tsumugi.engine.cluster import messages
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model.options import Options
from celery_tsumugi.model.records import NodeRecord

# The broker or a worker's main process acts on these. Celery revokes by stamps there.
_NEED_A_MESSAGE = frozenset({"expires", "routing_key", "exchange", "stamped_headers"})


def size(draft: Draft, node: NodeRecord, options: Options) -> int:
    if node.fan_out and node.fan_out.batch > 1:
        return node.fan_out.batch
    # With no queue, each may go another way.
    if node.declared or not node.queue or (count := draft.world.batch_size(node.task)) == 1:
        return 1
    # One that has been tried before may be what killed the process of its batch.
    is_ordinary = not (options.priority or node.stalls or node.is_redelivered)
    return count if is_ordinary and may_skip_broker(draft, node, options) else 1


def may_skip_broker(draft: Draft, node: NodeRecord, options: Options) -> bool:
    if options.inline is False or node.lanes:
        return False
    given = options.celery_options and messages.celery_options(draft.definitions, node)
    return not given or all(
        given[name] in (None, []) for name in _NEED_A_MESSAGE.intersection(given)
    )
