"""Decides which nodes a pool process runs after its message's own, and for how long.

That time is its *turn*. A node is *carried* in it only if nothing but the clock could tell that it
has had no message. All bodies start within `SLACK` of the message, whose time limits are longer by
that much. So each body has its full limits, as long as they are the same as the message's.
"""

import math
from collections.abc import Iterable, Iterator

from celery import Task

from celery_tsumugi import compat
from celery_tsumugi.broker.interception import is_overridden
from celery_tsumugi.broker.publisher import is_limited
from celery_tsumugi.engine.cluster import messages
from celery_tsumugi.engine.draft import Outgoing
from celery_tsumugi.engine.nodes.claims import Offer
from celery_tsumugi.model.messages import Kept
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.scheduler import retries
from celery_tsumugi.scheduler.core import Scheduler
from celery_tsumugi.worker import recycling, revocations
from celery_tsumugi.worker.pool import WorkerInfo, first_limits
from celery_tsumugi.worker.workloads import Workload

# In seconds. After a turn, other messages get theirs.
TURN = 0.1
SLACK = 0.3
# The most that nodes should keep another waiting, which an idle process could have run.
HOLD = 0.01
# A body that takes longer is taken as a sign that the nodes which wait for it will too.
SLOW = 0.025
# That is unless it has taken at most this many times as long as was expected.
_SURPRISE = 4
# The longest that a claimed body with a limit or a timeout waits while messages are made.
_SENDING = 0.2
# No message is made in the last seconds of a time limit, or in its second half if that is shorter.
_RESERVE = 30


class Turn:
    def __init__(self, scheduler: Scheduler, worker: WorkerInfo, task: Task) -> None:
        """``task`` is that of the message."""
        self._definitions, self._durations = scheduler.definitions, scheduler.durations
        self._worker, self._task, self._elapsed = worker, task, scheduler.elapsed
        self._tasks = task.app.tasks
        self._began = scheduler.elapsed()
        self._ends_at = self._began + (TURN if worker.may_carry else 0)
        self._time_limit_at = self._began + (worker.time_limit or math.inf)
        self._last: NodeRecord | None = None
        self._sends_until: float | None = None
        self._alike: dict[object, bool] = {}
        self.has_met_slow_body = False

    def end(self) -> None:
        self._ends_at = self._began

    def goes_on(self) -> bool:
        is_in_time = self._elapsed() < self._ends_at
        return is_in_time and not retries.is_stopping() and not recycling.is_process_used_up()

    def time_left(self) -> float:
        """The seconds until the message's time limit, without the slack."""
        return self._time_limit_at - self._elapsed()

    def note(self, node: NodeRecord, seconds: float, *, others_wait: bool) -> None:
        """Is called after each body."""
        if self._last:
            recycling.count_extra_task()
        self._last, self._sends_until = node, None
        is_slow = seconds > SLOW and not self._is_usual(node, seconds)
        if others_wait and is_slow and not node.is_batched:
            self.has_met_slow_body = True
            self.end()
        if self._worker.is_automatic:
            self._durations.note(node.task, seconds)

    def _is_usual(self, node: NodeRecord, seconds: float) -> bool:
        expected = self._durations.expected(node.task)
        return expected < TURN and seconds <= _SURPRISE * expected

    def may_hang(self, sent: Iterable[Outgoing]) -> bool:
        """A claimed node must not wait for another task's override of ``apply_async``."""
        for each in sent:
            if (task := self._tasks.get(each.node.task)) and is_overridden(task):
                return True
        return False

    def may_send(self, work: Workload) -> bool:
        """Making messages must neither use up a body's time nor run into the message's limit."""
        limit, now = self._worker.time_limit, self._elapsed()
        if limit and self.time_left() <= min(limit / 2, _RESERVE):
            return False
        self._sends_until = self._sends_until or now + _SENDING
        is_awaited = work.next_up and (limit or work.next_up.due)
        return not is_awaited or now < self._sends_until

    def room_for(self, task: str) -> int:
        """How many more nodes of the task may be claimed along with one."""
        seconds = min(SLOW, self._ends_at - self._elapsed()) if self.goes_on() else 0
        return int(max(seconds, 0) / self._durations.expected(task))

    def choose(self, offers: Iterator[Offer], *, others_wait: bool) -> list[NodeRecord]:
        """Picks the node to run next, and any that may wait for it."""
        chosen: list[NodeRecord] = []
        spent, left = 0.0, self._ends_at - self._elapsed()
        for node, is_wanted, is_next in offers:
            seconds = self._durations.expected(node.task)
            is_alone = not (chosen or others_wait)
            # It may end a little after the turn, if most of it lies within.
            fits = (
                seconds <= min(2 * left, TURN) if is_alone else spent + seconds <= min(left, HOLD)
            )
            # A task that asks to be sent again may want another worker.
            is_again = self._last is not None and self._last.ref == node.ref
            is_short = fits and self._worker.is_automatic and not is_again
            if (is_short or (is_wanted and is_alone)) and self._serves(node) and is_next():
                chosen.append(node)
                spent += seconds
                if others_wait:
                    break
        return chosen

    def _serves(self, node: NodeRecord) -> bool:
        options = messages.celery_options(self._definitions, node)
        own = options.get("time_limit"), options.get("soft_time_limit")
        # With no queue, only its `apply_async` can tell where it goes.
        may_be_served = not node.queue or node.queue in self._worker.queues
        return may_be_served and self._is_alike(node.task, *own) and self.accepts(node)

    def accepts(self, node: NodeRecord) -> bool:
        """Is asked for every node that the process would carry, also for those of a batch."""
        return self.can_carry(node.task) and is_unrevoked(node)

    def can_carry(self, task: str) -> bool:
        return self._worker.may_carry and not self._durations.is_ruled_out(task)

    def admits(self, node: NodeRecord, kept: Kept, *, has_travelled: bool) -> bool:
        """A router, a patch or a handler may have delayed it, or given it another way or limit."""
        request = kept.request
        is_served = has_travelled or kept.queue in self._worker.queues
        own = request.get("timelimit") or (None, None)
        if is_served and not request.get("eta") and self._is_alike(node.task, *own):
            return True
        self._durations.rule_out(node.task)
        return False

    def may_start(self, node: NodeRecord, task_id: str) -> bool:
        """Has the last word. Time has passed since the claim, and a revoke may have come."""
        is_late = self._elapsed() > self._began + max(SLACK, TURN)
        is_timed = self._worker.time_limit or node.due
        return not (is_late and is_timed) and not revocations.may_be_revoked(task_id)

    def _is_alike(self, name: str, *own_limits: float | None) -> bool:
        """Whether the worker would treat a message of this task as it has treated this one."""
        if (known := self._alike.get((name, own_limits))) is None:
            known = False
            if (task := self._tasks.get(name)) and not needs_message(task):
                tasks = task.time_limit, task.soft_time_limit
                limits = first_limits(own_limits, tasks, self._worker.default_limits)
                # Celery may kill the process of an unacknowledged message, to run that again.
                is_exposed = self._task.acks_late and not task.acks_late
                known = limits == self._worker.limits and not is_exposed
            self._alike[name, own_limits] = known
        return known


def is_unrevoked(node: NodeRecord) -> bool:
    return not (revocations.are_any() and revocations.may_be_revoked(node.message_id))


def needs_message(task: Task) -> bool:
    """A request class or a strategy of the user's must see each call in the main process."""
    return is_limited(task) or compat.has_own_handling(task)
