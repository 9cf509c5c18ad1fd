"""Fires the timers that are due, for a keeper or for an eager run.

A timer is leased and never popped: only the commit that does its work removes it. So if this
process dies, another fires the timer again.
"""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from celery_tsumugi.engine.cluster import routing, workers
from celery_tsumugi.engine.data import Snapshot
from celery_tsumugi.model import keys
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.transaction import Member, Range, Transaction
from celery_tsumugi.scheduler.core import Scheduler
from celery_tsumugi.scheduler.session import FollowUp, Session
from celery_tsumugi.store import OUTAGES

_BATCH = 50
_WORKERS_MAX_AGE = 0.05


class Timers:
    def __init__(
        self,
        scheduler: Scheduler,
        boot: str,
        new_session: Callable[[], Session],
        on_error: Callable[[Exception, str], None],
    ) -> None:
        # Follow-ups join the end, so long work takes turns with what has come due since.
        self.work: deque[FollowUp] = deque()
        self._scheduler = scheduler
        # The attempts whose bodies this worker is asked to kill: each node, and its token.
        self.terminations: deque[tuple[Ref, str]] = deque()
        self._boot = boot
        self._inbox = keys.inbox(boot)
        self._new_session = new_session
        self._on_error = on_error
        # What was last read of the workers, and when. Each node of a backlog asks for it.
        self._workers: Snapshot = {}
        self._workers_at = 0.0

    def collect(self) -> float | None:
        """Leases what is due, and returns the time of the next timer."""
        if len(self.work) >= _BATCH:
            # Leases on more would only run out; other keepers may have time.
            return None
        first = Transaction(reads=[Range(keys.TIMERS, _BATCH), Range(self._inbox, _BATCH)])
        _, now, (timers, handed), _ = self._scheduler.transact(first)
        due = {Member(keys.TIMERS, name): at for name, at in timers if at <= now}
        next_time = now if due or handed else next((at for _, at in timers), None)
        while due or handed:
            # A store that is full must take it, or no cancel or deletion would go on.
            lease = Transaction(dict(due.items()), frees_space=True)
            lease.members |= {Member(self._inbox, name): None for name, _ in handed}
            lease.members |= dict.fromkeys(due, now + self._scheduler.settings.lease / 2)
            committed, _, found, _ = self._scheduler.transact(lease)
            if committed:
                self.add(Ref.parse(member.name) for member in due)
                self._read_inbox([Ref.parse(name) for name, _ in handed])
                break
            # Another keeper has taken some.
            due = {m: at for m, at in zip(due, found, strict=True) if at == due[m]}
        return next_time

    def _read_inbox(self, refs: list[Ref]) -> None:
        self.terminations += [
            (Ref.parse(ref.owner), ref.part) for ref in refs if ref.kind == keys.TERMINATION
        ]
        # Workers of 0.1.0 put there what they lack the code for.
        if refs := [ref for ref in refs if ref.kind != keys.TERMINATION]:
            self.add(refs)
            self._new_session().commit(partial(routing.pass_to_pool, boot=self._boot, refs=refs))

    def add(self, work: Iterable[FollowUp]) -> None:
        self.work += [item for item in work if item not in self.work]

    def work_once(self) -> None:
        work = self.work.popleft()
        session = self._new_session()
        if self._scheduler.elapsed() - self._workers_at > _WORKERS_MAX_AGE:
            self._workers, self._workers_at = {}, self._scheduler.elapsed()
        # The rule adds what it reads to this snapshot.
        session.cache.known = read = dict(self._workers)
        try:
            session.work_on(work)
        except OUTAGES:
            raise
        except Exception as error:
            self._on_error(error, work.name if isinstance(work, Ref) else str(work))
        self._workers |= {q: v for q, v in read.items() if workers.is_about_workers(q)}
        self.add(session.follow_ups)
