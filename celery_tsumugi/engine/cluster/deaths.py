"""Ends what a pool process was doing when it died, and frees what a slow one is holding.

Its worker's main process sees the death at once and calls `report`, so no lease has to run out.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.engine.data import each
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import assignments, attempts, history
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.messages import Entry
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.model.outcomes import Outcome
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.states import NodeState

# A worker's boot, the dispatch id of a message, and the id of a pool process if there is one.
Process = tuple[str, str, int | None]

_UNSTORED = Failure("its process was lost before the results of its batch were stored")


class Death(NamedTuple):
    boot: str
    dispatch_id: str
    # None where tasks have no process of their own.
    pid: int | None
    outcome: Outcome
    entries: Sequence[Entry] = ()
    # What the process had noted: the node that it began last and the one that it was claiming,
    # those that it had yet to claim, and the one whose callback it called.
    claimed: Sequence[Ref] = ()
    held: Sequence[Entry] = ()
    calling: Ref | None = None
    # The token of the last body that it began, if it is certain that it began no later one.
    last_token: str | None = None

    def may_have_begun(self, node: NodeRecord) -> bool:
        return self.last_token in (None, node.token)


def running_node(draft: Draft, death: Death) -> NodeRecord | None:
    """The node whose body the process was running."""
    return next(filter(death.may_have_begun, _claimed_by(draft, death)), None)


def _claimed_by(draft: Draft, death: Death) -> list[NodeRecord]:
    """There are several only in a batch that is claimed together."""
    own = (entry.ref for entry in death.entries)
    return held_by(draft, death[:3], dict.fromkeys((*death.claimed, *own)))


def held_by(draft: Draft, process: Process, refs: Iterable[Ref]) -> list[NodeRecord]:
    """No other process's attempt counts."""
    boot, dispatch_id, pid = process
    nodes = each(refs, lambda ref: draft.records.locate(ref.owner, ref.part))
    return [
        node
        for node in nodes
        if node and node.state is NodeState.RUNNING and node.holder
        if node.holder == (boot, dispatch_id, pid or node.holder.pid)
    ]


def free_waiting(draft: Draft, process: Process | None, entries: Sequence[Entry]) -> None:
    """Sends the nodes that a slow process holds. Given the process, also those it has claimed."""
    delivery.hand_back(draft, entries)
    if process:
        claimed = held_by(draft, process, (entry.ref for entry in entries))
        attempts.give_back(draft, _repeatable(draft, claimed))


def _repeatable(draft: Draft, nodes: Iterable[NodeRecord]) -> list[NodeRecord]:
    """Only what is safe to repeat is claimed ahead of its body.

    Any other node is running on another thread, which has got a copy of the message.
    """
    guarantees = ((node, assignments.options_of(draft, node).guarantee) for node in nodes)
    return [node for node, given in guarantees if given == "at-least-once"]


def _archive_unstored(draft: Draft, death: Death, claimed: Sequence[NodeRecord]) -> None:
    """Ends the attempts of a batch that have run before the last. It does not count as a stall."""
    refs = [entry.ref for entry in death.entries]
    last = death.claimed[0] if death.claimed else None
    earlier = refs[: refs.index(last)] if last in refs else ()
    for node in _repeatable(draft, (node for node in claimed if node.ref in earlier)):
        history.archive(draft, node, "lost", _UNSTORED, draft.now)


def report(draft: Draft, death: Death) -> None:
    claimed = _claimed_by(draft, death)
    _archive_unstored(draft, death, claimed)
    # An at-most-once node's outcome is stored before the next body begins. So one that is still
    # claimed under another token has not run.
    attempts.give_back(draft, [node for node in claimed if not death.may_have_begun(node)])
    if running := list(filter(death.may_have_begun, claimed)):
        attempts.end(draft, running[0], death.outcome)
        attempts.give_back(draft, _repeatable(draft, running[1:]))
    if death.calling:
        draft.lost_holder = Holder(death.boot, death.dispatch_id, death.pid or 0)
        draft.timers.wake(death.calling)
    delivery.hand_back(draft, [*death.entries[1:], *death.held])
