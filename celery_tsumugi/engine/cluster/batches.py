"""Says which nodes may do without a message of their own, and how many share one.

Children share messages by their fan-out's `batch`, or else if their task has lately been short.
The process that gets such a message runs them in turn, and hands back what it has no time for.
"""

from celery_tsumugi.engine.cluster import messages
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.options import Options
from celery_tsumugi.model.records import RELEASE_SCAN, NodeRecord

# The broker or a worker's main process acts on these. Celery revokes by stamps there.
_NEED_A_MESSAGE = frozenset({"expires", "routing_key", "exchange", "stamped_headers"})


def size(draft: Draft, node: NodeRecord, options: Options) -> int:
    if node.fan_out and node.is_batched:
        return node.fan_out.batch
    # With no queue, each may go another way.
    if node.declared or not node.queue:
        return 1
    usual, most = draft.world.batch_sizes(node.task)
    # One that has been tried before may be what killed the process of its batch.
    is_ordinary = not (options.priority or node.stalls or node.is_redelivered)
    if most == 1 or not (is_ordinary and may_skip_broker(draft, node, options)):
        return 1
    return usual if usual == most else max(usual, min(most, _share(draft, node)))


def _share(draft: Draft, child: NodeRecord) -> int:
    """Divides the later siblings among all the messages that workers can hold.

    So batches shrink towards the end, and no process is idle while a child waits in one. A child
    has a share only when it is first released, since later its siblings may all have ended.
    """
    parent = draft.records.loaded(child.run, child.parent_id or "")
    if not (parent and parent.window and parent.scan == RELEASE_SCAN):
        return 0
    held = draft.counters.value(keys.CAPACITY, exact=False)
    return (parent.children - child.index) // held if held > 0 else 0


def may_skip_broker(draft: Draft, node: NodeRecord, options: Options) -> bool:
    if options.inline is False or node.lanes:
        return False
    given = options.celery_options and messages.celery_options(draft.definitions, node)
    return not given or all(
        given[name] in (None, []) for name in _NEED_A_MESSAGE.intersection(given)
    )
