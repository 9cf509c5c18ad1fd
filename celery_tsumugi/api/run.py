"""`Run`, the handle through which users wait for a run, read it and change it.

A handle belongs to one run. If that is deleted and its id is used again, the handle raises
`ResultExpiredError` and never touches the new run.
"""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar, cast

from celery_tsumugi.api import acting, readers, repairs, waiting
from celery_tsumugi.api.run_reader import RunReader
from celery_tsumugi.api.status import PlannedNode
from celery_tsumugi.codec.numbers import unrounded
from celery_tsumugi.codec.values import encode
from celery_tsumugi.definition.runnable import refusing
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.runs import events, lifecycle, mail, retention, revisions
from celery_tsumugi.engine.runs.actions import Action
from celery_tsumugi.errors import (
    InvalidInputError,
    RunCancelledError,
    RunFailedError,
)
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.names import (
    Duration,
    Id,
    check_flag,
    check_seconds,
    check_text,
)
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.model.states import RunState
from celery_tsumugi.scheduler.session import Session

T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)


class Run(RunReader, Generic[R_co]):
    """It holds no state of the run: every call asks the store."""

    def wait(self, timeout: Duration | None = None) -> R_co:
        """Waits for the run's end, also through outages of the store, and returns its result."""
        return cast(R_co, waiting.wait(self._runtime, self.id, self._outcome, timeout))

    async def wait_async(self, timeout: Duration | None = None) -> R_co:
        """As `wait`, for asyncio. Cancelling it ends the waiting, and not the run."""
        return cast(R_co, await waiting.wait_async(self._runtime, self.id, self._outcome, timeout))

    def cancel(
        self,
        grace: Duration | None = None,
        *,
        terminate: bool = False,
        if_revision: str | None = None,
    ) -> None:
        """Nodes that have not started never will. Running ones are given up after ``grace``.

        ``terminate`` kills the running ones now, on the pools that can.
        """
        seconds = check_cancel(grace, terminate)
        action = acting.action("cancel", self.id, grace=seconds, terminate=terminate)
        self._change(
            action, lambda d, run: lifecycle.cancel(d, run, seconds, terminate), if_revision
        )

    def resume(
        self,
        from_node: Id | None = None,
        *,
        complete: Mapping[str, Any] | None = None,
        input: Any = repairs.UNCHANGED,
        if_revision: str | None = None,
    ) -> None:
        """Keeps what has completed. ``from_node`` also redoes that node and all downstream.

        ``complete`` gives failed nodes their results, and ``input`` replaces the run's.
        """
        repair = repairs.prepare(self._runtime, self._record, from_node, complete, input)
        action = acting.action("resume", self.id, **repair.details)
        repairs.warn_of_unreached(self.id, self._change(action, repair.apply, if_revision))

    def preview_resume(
        self,
        from_node: Id | None = None,
        *,
        complete: Mapping[str, Any] | None = None,
        input: Any = repairs.UNCHANGED,
    ) -> list[PlannedNode]:
        """What `resume` would do with each node that it does not keep. It raises the same too."""
        repair = repairs.prepare(self._runtime, self._record, from_node, complete, input)
        return repairs.preview(self._runtime, self._record, repair)

    def delete(self, *, wait: bool = True, if_revision: str | None = None) -> None:
        """Removes a finished run with all that it owns.

        Without ``wait`` it is gone at once too, but workers may have to remove some of its data.
        """
        action, session = acting.action("delete", self.id), Session(self._runtime.scheduler)

        def rule(draft: Draft) -> None:
            retention.delete(draft, self._at_revision(draft, if_revision))
            acting.note_in_ring(draft, action)

        session.commit(rule)
        acting.log(action)
        while wait and session.follow_ups:
            session.work_on(session.follow_ups.popleft())
        session.follow_up()

    def send(self, name: str, value: object = None, *, if_revision: str | None = None) -> None:
        """Sends an event. Its value is kept until the run asks for it."""
        with refusing(InvalidInputError):
            name = check_text(name, "an event's name")
        limit = self._runtime.registry.settings.max_value_size
        text = encode(unrounded(value), limit, f"the event {name!r}")
        action = acting.action("send", self.id, event=name)
        self._change(action, lambda draft, run: events.send(draft, run, name, text), if_revision)

    def post(
        self,
        topic: Id,
        value: object = None,
        *,
        id: Id | None = None,
        if_revision: str | None = None,
    ) -> bool:
        """Queues a message for ``step.receive``. Gives False if this ``id`` was posted before."""
        with refusing(InvalidInputError):
            name = check_text(topic, "a message's topic")
            post_id = None if id is None else check_text(id, "a message's id")
        limit = self._runtime.registry.settings.max_value_size
        text = encode(unrounded(value), limit, f"the message of {name!r}")
        action = acting.action("post", self.id, topic=name)
        return self._change(
            action, lambda d, run: mail.post(d, run, name, text, post_id), if_revision
        )

    def _change(
        self, action: Action, change: Callable[[Draft, RunRecord], T], if_revision: str | None
    ) -> T:
        """A change that gives False has done nothing."""

        def rule(draft: Draft) -> T:
            if (value := change(draft, self._at_revision(draft, if_revision))) is not False:
                acting.note_in_run(draft, action)
            return value

        if (value := self._runtime.change(rule)) is not False:
            acting.log(action)
        return value

    def _at_revision(self, draft: Draft, if_revision: str | None) -> RunRecord:
        if not isinstance(if_revision, str | None):
            raise InvalidInputError(
                f"if_revision must be the text in a status's `revision`, not {if_revision!r}"
            )
        run = self._record(draft)
        if if_revision is not None:
            revisions.check(run, if_revision)
        return run

    def _outcome(self, draft: Draft) -> tuple[bool, Any]:
        run = self._record(draft)
        if run.state is RunState.CANCELLED:
            raise RunCancelledError(f"run {self.id!r} was cancelled")
        if run.state is RunState.FAILED:
            error = run.error or Failure(run.state)
            raise RunFailedError(
                self.id, run.error_node, error.type, error.message, error.traceback
            )
        if not run.finished:
            return False, None
        return True, readers.result_of_run(draft, self._runtime.registry, run)


def check_cancel(grace: Duration | None, terminate: bool) -> float | None:
    """Gives the grace in seconds."""
    with refusing(InvalidInputError):
        if check_flag(terminate, "terminate") and grace is not None:
            raise ValueError("terminate leaves running tasks no time, so give it without a grace")
        return None if grace is None else check_seconds(grace, "grace", zero=True)
