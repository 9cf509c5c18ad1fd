"""Ends what a pool process was doing when it died.

Its worker's main process sees the death at once and calls `report`, so no lease has to run out.
"""

from collections.abc import Sequence
from typing import NamedTuple

from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import attempts
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.messages import Entry
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.model.outcomes import Outcome
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.states import NodeState


class Death(NamedTuple):
    boot: str
    dispatch_id: str
    # None where tasks have no process of their own.
    pid: int | None
    outcome: Outcome
    entries: Sequence[Entry] = ()
    # What the process had noted: a node that its message only carried, or whose callback it called.
    running: Ref | None = None
    calling: Ref | None = None


def running_node(draft: Draft, death: Death) -> NodeRecord | None:
    """The node whose body the process was running. No other process's attempt counts."""
    refs = [Ref("node", entry.run_id, entry.node_id) for entry in death.entries]
    refs += [death.running] if death.running else []
    for node in each(refs, lambda ref: draft.records.locate(ref.owner, ref.part)):
        holder = node.holder if node and node.state is NodeState.RUNNING else None
        if holder and holder == (death.boot, death.dispatch_id, death.pid or holder.pid):
            return node
    return None


def report(draft: Draft, death: Death) -> None:
    if node := running_node(draft, death):
        attempts.end(draft, node, death.outcome)
    if death.calling:
        draft.lost_holder = Holder(death.boot, death.dispatch_id, death.pid or 0)
        draft.timers.wake(death.calling)
    # The rest of a batch has died with it.
    delivery.send_again(draft, death.entries[1:])
