"""Gets an attempt's outcome into the store, whatever goes wrong meanwhile.

Trouble with the store is waited out. After any other error the commit is tried again, without the
nodes that follow. If it still fails, the node fails with that error as its cause.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded

from celery_tsumugi.body.attempt import Attempt
from celery_tsumugi.engine.children import staging
from celery_tsumugi.engine.decide import reconcile_woken
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import attempts
from celery_tsumugi.engine.world import Abandoned
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.outcomes import Outcome, Raised, Succeeded
from celery_tsumugi.model.records import NodeRecord

logger = logging.getLogger("celery_tsumugi")

# In leases, before each further try.
_DELAYS = 0, 1 / 32, 1 / 8, 1 / 4, 1 / 2


@dataclass
class Report:
    attempt: Attempt
    outcome: Outcome
    # Runs at the end of the outcome's commit, to claim the next node. `answer` is what it returned.
    then: Callable[[Draft], Any]
    # Successes of the same batch that have waited for this commit.
    earlier: Sequence[tuple[NodeRecord, Outcome]] = ()
    answer: Any = None
    # Why not even the node's failure could be stored.
    error: Exception | None = None

    def store(self) -> None:
        session, node = self.attempt.session, self.attempt.node
        try:
            self.answer = self._commit(self.outcome, self.then)
            return
        except (Abandoned, SoftTimeLimitExceeded):
            # The limit was meant for the body, which has ended. It strikes only once.
            pass
        except Exception:
            logger.exception("Could not store the outcome of %s; trying again.", node.ref.name)
        session.world.trusted_run = None
        for delay in _DELAYS:
            session.scheduler.sleep(delay * min(session.scheduler.settings.lease, 30))
            try:
                self._commit(self.outcome)
                return
            except Exception as error:
                cause = Failure.of(error)
        message = f"the attempt ended, but its outcome could not be stored: {cause.message}"
        self._commit(Raised(cause._replace(message=message), recoverable=False))

    def _commit(self, outcome: Outcome, then: Callable[[Draft], Any] = lambda draft: None) -> Any:
        node, token, session = self.attempt.node, self.attempt.token, self.attempt.session

        def rule(draft: Draft) -> Any:
            for other, success in self.earlier:
                attempts.report(draft, other.run.id, other.id, other.token or "", success)
            attempts.report(draft, node.run.id, node.id, token, outcome)
            reconcile_woken(draft)
            return then(draft)

        held: dict[str, Any] = {"run_id": node.run.id, "node_id": node.id, "token": token}
        for piece in outcome.pieces[:-1]:
            session.commit(partial(attempts.keep_early, piece=piece, **held))
        if outcome.pieces[1:]:
            outcome = replace(outcome, pieces=outcome.pieces[-1:])
        if isinstance(outcome, Succeeded) and outcome.spawned:
            # Many children, or large ones, would be too much for one commit.
            *early, _ = staging.chunks(outcome.spawned)
            for number, chunk in enumerate(early):
                session.commit(partial(attempts.stage_early, number=number, chunk=chunk, **held))
            outcome = replace(outcome, staged=len(early))
        return session.commit(rule)
