"""The main process's side of a node's message: deaths that the pool's process cannot report."""

import logging
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, Protocol

from billiard.einfo import ExceptionWithTraceback
from celery import Task
from celery.exceptions import Ignore, Terminated, TimeLimitExceeded, WorkerLostError
from celery.utils.imports import symbol_by_name
from celery.worker.request import Request
from celery.worker.state import task_ready

from celery_tsumugi.engine import attempts, delivery
from celery_tsumugi.engine.draft import Draft, each
from celery_tsumugi.errors import TsumugiError
from celery_tsumugi.model import keys
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Entry, Lost, Outcome, Stopped, TimedOut
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.scheduler.session import Rule, Session, no_patience
from celery_tsumugi.worker import wire
from celery_tsumugi.worker.executor import STATION, Station
from celery_tsumugi.worker.runtime import Runtime

logger = logging.getLogger("celery_tsumugi")


class Host(Protocol):
    """A running worker."""

    runtime: Runtime
    boot: str
    # Whether tasks run in processes of their own.
    forks: bool

    def station(self, request: Request) -> Station: ...

    def report(self, rule: Rule[None]) -> None: ...


# By host name, since tests embed several workers in one process.
hosts: dict[str, Host] = {}


def watch(task: Task) -> None:
    """Adds `NodeRequest` to the task's own request class."""
    base = symbol_by_name(task.Request)
    if not issubclass(base, NodeRequest):
        task.Request = _combined(base)


@cache
def _combined(base: type) -> type:
    return type(base.__name__, (NodeRequest, base), {})


def report_death(
    boot: str, pid: int | None, entries: Sequence[Entry], outcome: Outcome, draft: Draft
) -> None:
    for entry in entries:
        ref = Ref("node", entry.run_id, entry.node_id)
        attempts.report_death(draft, boot, entries[0].ticket, pid, ref, outcome)
    # The rest of a batch has died with it.
    delivery.send_again(draft, entries[1:])


class NodeRequest(Request):  # type: ignore[misc]
    entries: list[Entry] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if wire.is_node(self._kwargs):
            self.entries = wire.entries(self._kwargs)
            self._request_dict[STATION] = tuple(hosts[self.hostname].station(self))

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if self.entries and not soft:
            self._report_death(TimedOut(Failure.of(TimeLimitExceeded(timeout))))
        super().on_timeout(soft, timeout)

    def on_failure(
        self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False
    ) -> Any:
        error = exc_info.exception
        error = error.exc if isinstance(error, ExceptionWithTraceback) else error
        if self.entries and isinstance(error, Ignore):
            # Celery sends none, so monitors would show the task as started for ever.
            self.send_event("task-succeeded", result="'suspended, or not needed'", runtime=0)
        # With `return_ok`, the tracer has returned, so the outcome is stored.
        if self.entries and not return_ok and not isinstance(error, Terminated | TimeLimitExceeded):
            lost = Lost(f"its worker process was lost ({Failure.of(error).summary})")
            if not self._report_death(lost) and isinstance(error, WorkerLostError | SystemExit):
                # Celery would send `task_failure` for a task that has ended well, or never began.
                logger.error(
                    "A process was lost while it served a message for %s: %s", self.name, error
                )
                self.send_event("task-succeeded", result="'its process was lost later'", runtime=0)
                task_ready(self)
                return self.acknowledge()
        return super().on_failure(exc_info, send_failed_event, return_ok)

    def _announce_cancelled(self, *args: Any, **kwargs: Any) -> None:
        if self.entries:
            self._report_death(Lost(f"worker {self.hostname} gave up the task"))
        super()._announce_cancelled(*args, **kwargs)

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        if self.entries and terminated:
            self._report_death(Stopped("its Celery task was revoked and terminated"))
        elif self.entries:
            state = NodeState.FAILED if expired else NodeState.CANCELLED
            failure = Failure("its message expired" if expired else "its Celery task was revoked")
            rule = partial(delivery.refused, entries=self.entries, state=state, failure=failure)
            hosts[self.hostname].report(rule)
        super()._announce_revoked(reason, terminated, signum, expired)

    def _report_death(self, outcome: Outcome) -> bool:
        """False if none of the message's own nodes was running."""
        host, entries = hosts[self.hostname], self.entries or []
        # Under gevent, `worker_pid` names a greenlet.
        pid = self.worker_pid if host.forks else None
        hit = True
        try:
            hit = self._show_real_arguments(host, entries)
        except TsumugiError as error:
            logger.warning("Hooks of %s get no arguments: %s", self.task.name, error)
        host.report(partial(report_death, host.boot, pid, entries, outcome))
        return hit

    def _show_real_arguments(self, host: Host, entries: Sequence[Entry]) -> bool:
        """Those of the running node, for the hooks that Celery is about to call in this process."""

        def read(draft: Draft) -> tuple[bool, str | None]:
            nodes = each(entries, lambda entry: draft.locate(entry.run_id, entry.node_id))
            ours = host.boot, entries[0].ticket
            running = [node.id for node in nodes if node and (node.holder or ())[:2] == ours]
            shown = running[0] if running else entries[0].node_id
            return bool(running), draft.peek(keys.payload(entries[0].run_id, shown))

        hit, payload = Session(host.runtime.scheduler, no_patience).commit(read)
        arguments = host.runtime.registry.arguments(self.task.name, payload or "[[],{},[]]")
        self._args, self._kwargs = wire.with_additions(self.request_dict["kwargs"], *arguments)
        return hit
