"""What a rule knows of the process that it runs in. The scheduler fills it in."""

from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import IntEnum

from celery_tsumugi.engine.definitions import Definitions
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.node_fields import Holder
from celery_tsumugi.model.settings import Settings
from celery_tsumugi.model.shape import Shape


class Confidence(IntEnum):
    """How much this process may conclude from the silence of others."""

    # Not a keeper, or one that has lately lost the store: others may have results to report.
    NONE = 0
    # May act on timeouts and on messages that seem lost.
    STEADY = 1
    # Has renewed its own lease without a break for a whole lease, so may expire those of others.
    SURE = 2


@dataclass(slots=True)
class World:
    """All that a rule knows of the process that it runs in."""

    settings: Settings
    definitions: Definitions
    # By version. Shapes never change, so they outlive slices.
    shapes: MutableMapping[str, Shape]
    confidence: Confidence = Confidence.NONE
    # Forward jumps of the store's clock: its time after each, and the seconds skipped.
    clock_jumps: tuple[tuple[float, float], ...] = ()
    is_keeper: bool = False
    # The rest is for `nodes.callbacks`. This run's callbacks may be called without a claim.
    trusted_run: str | None = None
    # Set in a pool process that has the time to claim callbacks, with the tokens of its claims.
    holder: Holder | None = None
    claims: set[str] = field(default_factory=set)
    # Where a pool process sends callbacks that it has no time for.
    home_queue: str | None = None
    # Is put around each call of the user's code.
    supervise: Callable[[Ref], AbstractContextManager[object]] = nullcontext

    def skipped_since(self, time: float | None) -> float:
        """Seconds that the store's clock has skipped do not count against a time limit."""
        return sum(seconds for at, seconds in self.clock_jumps if at > (time or 0))
