"""Keeps track of the nodes that a pool process holds while it serves one message.

The main process knows only the message. So whatever else is taken goes on the scratchpad first,
and is not lost with the process.
"""

from collections import deque
from collections.abc import Sequence

from celery_tsumugi.engine.cluster import delivery
from celery_tsumugi.engine.nodes.claims import Claim
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.messages import Entry, Kept
from celery_tsumugi.model.outcomes import Outcome, Succeeded
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.worker.scratchpads import Hand, Scratchpad

# A larger result is stored at once, so that no commit grows large.
_LARGEST_HELD = 2**14
# Three of them must fit on the scratchpad, in any script.
_LONGEST_SHOWN = 512


class Workload:
    def __init__(self, entries: Sequence[Entry], scratchpad: Scratchpad | None) -> None:
        self.entries, self.unclaimed = entries, deque(entries)
        # Of a batch that is claimed together: those yet to run, and the successes yet to be stored.
        self.claimed: deque[NodeRecord] = deque()
        self.succeeded: list[tuple[NodeRecord, Outcome]] = []
        # The claimed node whose body is to begin next.
        self.next_up: NodeRecord | None = None
        # The `Kept.call` of a claimed node that has to be sent after all.
        self.made: dict[Ref, object] = {}
        self.hand = Hand(entries[0].dispatch_id)
        self._overtaker: NodeRecord | None = None
        self._has_begun_own = False
        self._later = {entry[:2] for entry in entries[1:]}
        self._scratchpad = scratchpad

    def was_sent_for(self, node: NodeRecord) -> bool:
        """Whether the message was made for this node, and so has its task id."""
        return node.ref[1:] == self.entries[0][:2]

    def has_message(self, node: NodeRecord) -> bool:
        """Whether this message or another was made for this attempt of the node."""
        return node is self._overtaker or (self.was_sent_for(node) and not self._has_begun_own)

    def is_own(self, node: NodeRecord) -> bool:
        """Whether the node would be the first to run, and the message was made for it."""
        return not self.hand.node and self.was_sent_for(node)

    @property
    def has_given_way(self) -> bool:
        """Whether the first node to run has been claimed in place of the message's own."""
        return not self.hand.node and self.entries[0] in self.unclaimed

    @property
    def holds_own(self) -> bool:
        """Whether the message's own node is still waiting here."""
        return self.entries[0] in self.unclaimed or any(map(self.was_sent_for, self.claimed))

    def is_of_message(self, node: NodeRecord) -> bool:
        return (node.run.id, node.id) in self._later or self.was_sent_for(node)

    def announce(self, claim: Claim) -> Claim:
        """Is called before the claim's commit, which this process may not outlive."""
        self.next_up = claim.node
        if claim.kept or (claim.node and not (claim.settled and self.is_of_message(claim.node))):
            name = claim.node.ref.name if claim.node else ""
            kept = self._beside_message(claim.kept) if claim.kept or self.unclaimed else ()
            self._write(self.hand._replace(next_node=name, kept=kept))
        return claim

    def _beside_message(self, kept: Sequence[Entry]) -> list[Sequence[str]]:
        """Lists what waits here, apart from the message's later entries."""
        waiting = (entry for entry in self.unclaimed if entry[:2] not in self._later)
        return [tuple(delivery.to_hand_back(entry)) for entry in (*kept, *waiting)]

    def take_in(self, claim: Claim | None) -> NodeRecord | None:
        """Is called after that commit. Gives the node to run next."""
        if claim:
            self._overtaker = claim.node if claim.overtakes else None
            for entry in claim.settled:
                self.unclaimed.remove(entry)
            self.unclaimed.extendleft(reversed(claim.kept))
            self.claimed += filter(None, (claim.node, *claim.along))
        self.next_up = self.claimed.popleft() if self.claimed else None
        return self.next_up

    def put_back(self, node: NodeRecord) -> None:
        """The node that `take_in` gave will not run here."""
        self.claimed.appendleft(node)
        self.next_up = None

    def begin(self, node: NodeRecord, task_id: str, message: Kept, *, is_own: bool) -> bool:
        """Returns False if the main process cannot be told."""
        self._has_begun_own |= self.was_sent_for(node)
        names = node.ref.name, node.token or "", node.task, task_id
        hand, header, self.next_up = self.hand, message.request.get, None
        texts = message.name, str(header("argsrepr")), str(header("kwargsrepr"))
        shown = [text[:_LONGEST_SHOWN] for text in texts]
        return self._write(Hand(hand.dispatch_id, *names, not is_own, "", hand.kept, shown))

    def hold_back(self, node: NodeRecord, outcome: Outcome) -> bool:
        """Keeps a plain success for a later commit, if more claimed nodes are waiting."""
        if not (self.claimed and isinstance(outcome, Succeeded)):
            return False
        if outcome.spawned or outcome.pieces or len(outcome.result) > _LARGEST_HELD:
            return False
        self.succeeded.append((node, outcome))
        return True

    def _write(self, hand: Hand) -> bool:
        self.hand = hand
        return bool(self._scratchpad and self._scratchpad.hand.replace(hand))
