"""The scheduler as a Celery task, ``tsumugi.advance``.

When a body ends, the `attempt_ended` signal runs it in the same process, which saves a hop through
the broker. As a message, it brings work to a worker that has the flow's code, or the time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from celery import Celery, Task
from celery.exceptions import SoftTimeLimitExceeded
from celery.utils.dispatch import Signal

from celery_tsumugi.engine import attempts, delivery
from celery_tsumugi.engine.decide import work_off
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model.jobs import Outcome
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.scheduler.session import Session
from celery_tsumugi.worker import wire
from celery_tsumugi.worker.attempt import Attempt
from celery_tsumugi.worker.publisher import is_limited
from celery_tsumugi.worker.runtime import Runtime

attempt_ended = Signal(name="tsumugi_attempt_ended", providing_args={"report"})


@dataclass
class Report:
    attempt: Attempt
    outcome: Outcome
    # Rides on the outcome's commit, to claim the next node.
    then: Callable[[Draft], Any]
    answer: Any = None


class Advance(Task):  # type: ignore[misc]
    name = wire.ADVANCE
    ignore_result = True
    typing = False

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def run(self, timers: Sequence[str] = (), marker: tuple[str, float] | None = None) -> None:
        session = Session(self.runtime.scheduler, may_expand=not is_limited(self))
        if marker:
            session.commit(partial(delivery.marker_passed, queue=marker[0], sent_at=marker[1]))
        session.follow_ups.extend(map(Ref.parse, timers))
        session.follow_up()

    @staticmethod
    def on_attempt_ended(report: Report, **_: Any) -> None:
        node, session = report.attempt.node, report.attempt.session

        def rule(draft: Draft) -> Any:
            token = report.attempt.token
            attempts.report(draft, node.run.id, node.id, token, report.outcome)
            work_off(draft)
            return report.then(draft)

        try:
            report.answer = session.commit(rule)
        except SoftTimeLimitExceeded:
            # The limit was meant for the body, which has ended. It strikes only once.
            report.answer = session.commit(rule)


attempt_ended.connect(Advance.on_attempt_ended, weak=False)


def register(app: Celery, runtime: Runtime) -> None:
    if wire.ADVANCE not in app._tasks:
        # A class of its own, since Celery binds classes to apps.
        task = type("Advance", (Advance,), {"__module__": __name__})(runtime)
        app._tasks[wire.ADVANCE] = task
        task.bind(app)
