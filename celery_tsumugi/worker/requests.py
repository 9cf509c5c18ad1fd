"""Reports what a pool process cannot: that it died, ran out of time, or was revoked.

`NodeRequest` is mixed into each task's request class, and runs in the worker's event loop, which
must never wait for the store. Celery's own handling of a death calls the task's hooks, and those
need the real arguments from the store. So for a node that handling runs in a background thread.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

from celery import Task
from celery.exceptions import Terminated, TimeLimitExceeded, WorkerLostError
from celery.utils.imports import symbol_by_name
from celery.worker.request import Request
from kombu.utils.functional import LRUCache

from celery_tsumugi import compat
from celery_tsumugi.body.execution import NotNeeded
from celery_tsumugi.broker import message_format
from celery_tsumugi.definition.canvas.serializing import encode_exception
from celery_tsumugi.engine.canvas import values
from celery_tsumugi.engine.cluster import deaths, delivery
from celery_tsumugi.engine.cluster.deaths import Death
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.errors import TsumugiError
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.messages import EXPIRED, Entry
from celery_tsumugi.model.outcomes import Lost, Outcome, Stopped, TimedOut
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.scheduler.retries import no_retries
from celery_tsumugi.scheduler.session import Rule, Session
from celery_tsumugi.worker.background import Background
from celery_tsumugi.worker.pool import WORKER_INFO, WorkerInfo
from celery_tsumugi.worker.pool_monitor import store_saved_result
from celery_tsumugi.worker.scratchpads import Note, Scratchpads

logger = logging.getLogger("celery_tsumugi")

# The hooks in this process get no more of a chord's list.
_ITEMS = 1000
# The pause before a message of an unknown task is sent again. It grows, since this worker gets
# every copy while those that have the task are busy.
_FIRST_PAUSE, _PAUSE_GROWTH = 0.05, 1.5
# The next pause, by dispatch id.
_pauses = LRUCache(10_000)


class Host(Protocol):
    """A running worker."""

    boot: str
    background: Background
    # None unless tasks run in processes of their own.
    scratchpads: Scratchpads | None

    @property
    def runtime(self) -> Runtime: ...

    def worker_info(self, request: Request) -> WorkerInfo: ...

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


def _timed_out(error: BaseException) -> Outcome:
    return TimedOut(Failure.of(error), exception=encode_exception(error))


class _LastWork(NamedTuple):
    """What a dead process was doing."""

    # The task of the node whose body it was running, if there was one.
    task: str | None
    # The Celery task id of that node, unless it is the message's own.
    carried_id: str | None = None
    # The message's first node had ended well before.
    first_ended_well: bool = False


class NodeRequest(compat.Request):
    entries: Sequence[Entry] = ()
    # The worker's lease lists them while it holds this message. Empty for a task outside runs.
    dispatch_ids: Sequence[str] = ()
    _has_died = False
    _last_work: _LastWork | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if message_format.is_node(self.kwargs):
            self.entries = message_format.entries(self.kwargs)
            self.dispatch_ids = [entry.dispatch_id for entry in self.entries]
        elif self.type == message_format.ADVANCE:
            self.dispatch_ids = [self.id]
        if self.dispatch_ids:
            self.request_dict[WORKER_INFO] = tuple(hosts[self.hostname].worker_info(self))

    @property
    def store_errors(self) -> bool:
        """The run may yet repeat a lost task, so it decides what the backend shows."""
        return not self.entries and super().store_errors

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if soft or not self.dispatch_ids:
            super().on_timeout(soft, timeout)
            return
        outcome = _timed_out(TimeLimitExceeded(timeout))
        self.mark_ready()
        self._died(outcome, partial(self.on_hard_timeout, timeout))

    def on_failure(
        self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False
    ) -> None:
        go_on = partial(super().on_failure, exc_info, send_failed_event, return_ok)
        error = compat.exception_in(exc_info)
        if self.entries and isinstance(error, NotNeeded):
            # Celery sends none, so monitors would show the task as started for ever.
            self.send_event("task-succeeded", result="'suspended, or not needed'", runtime=0)
        # With `return_ok`, the tracer has returned, so the outcome is stored.
        if not self.dispatch_ids or return_ok or isinstance(error, Terminated):
            go_on()
            return
        failure = Failure.of(error)
        lost = Lost(f"its worker process was lost ({failure.summary})")
        self.mark_ready()
        if isinstance(error, MemoryError):
            # Celery raises it here, to stop the worker.
            self._died(lost)
            go_on()
        elif self.entries and isinstance(error, WorkerLostError | SystemExit):
            self._died(lost, partial(self._announce_loss, exc_info, failure))
        else:
            self._died(_timed_out(error) if isinstance(error, TimeLimitExceeded) else lost, go_on)

    def on_cancelled(self, go_on: Callable[[], object]) -> None:
        if not self.dispatch_ids:
            go_on()
            return
        self.mark_ready()
        self._died(Lost(f"worker {self.hostname} gave up the task"), go_on)

    def on_revoked(self, go_on: Callable[[], object], terminated: bool, expired: bool) -> None:
        if self.dispatch_ids and terminated:
            self.mark_ready()
            self._died(Stopped("its Celery task was revoked and terminated"), go_on)
            return
        if self.entries:
            state = NodeState.FAILED if expired else NodeState.CANCELLED
            failure = Failure(EXPIRED if expired else "its Celery task was revoked")
            rule = partial(delivery.refused, entries=self.entries, state=state, failure=failure)
            hosts[self.hostname].report(rule)
        go_on()

    def _died(self, outcome: Outcome, then: Callable[[], object] = lambda: None) -> None:
        """Reports the death, once, and has Celery go on with it in the background."""
        host = hosts[self.hostname]
        topic = f"task {self.id}"
        if not self._has_died:
            self._has_died = True
            # Under gevent, `worker_pid` names a greenlet.
            pid = self.worker_pid if host.scratchpads else None
            note = host.scratchpads.take(pid) if host.scratchpads and pid else None
            running = note.ref if note and note.task_id else None
            calling = note.ref if note and not note.task_id else None
            death = Death(
                host.boot, self.dispatch_ids[0], pid, outcome, self.entries, running, calling
            )
            if note and note.token:
                host.report(partial(store_saved_result, note))
            host.background.submit(topic, partial(self._report_death, host, death, note))
        host.background.submit(topic, then)

    def _report_death(self, host: Host, death: Death, note: Note | None) -> None:
        try:
            if self.entries:
                self._load_last_work(host.runtime, death, note or Note(""))
        except TsumugiError as error:
            logger.warning("Hooks of %s get no arguments: %s", self.task.name, error)
        finally:
            host.report(partial(deaths.report, death=death))

    def _load_last_work(self, runtime: Runtime, death: Death, note: Note) -> None:
        """Finds the node that was running, and gives its arguments to the hooks that come next."""

        def read(draft: Draft) -> tuple[NodeRecord | None, NodeRecord | None, str | None]:
            first = draft.records.locate(self.entries[0].run_id, self.entries[0].node_id)
            running = deaths.running_node(draft, death)
            shown = running if running and running.task == self.task.name else first
            payload = values.whole_payload(draft, shown, _ITEMS) if shown else None
            return first, running, payload

        first, running, payload = Session(runtime.scheduler, no_retries).commit(read)
        # Its result may be on the scratchpad, and not yet in the store.
        was_saved = bool(note.token and note.task_id == self.id)
        self._last_work = _LastWork(
            running.task if running and not note.token else None,
            note.task_id if note.task_id not in ("", self.id) else None,
            was_saved or bool(first and (first.work_done or first.state is NodeState.WAITING)),
        )
        arguments = runtime.registry.arguments(self.task.name, payload or "[[],{},[]]")
        self.set_arguments(*message_format.with_additions(self.request_dict["kwargs"], *arguments))

    def _announce_loss(self, exc_info: Any, failure: Failure) -> None:
        """Celery would blame the message's first node, which may have ended long before."""
        work = self._last_work or _LastWork(self.task.name)
        blames_first = bool(work.task and not work.carried_id)
        if work.task == self.task.name:
            super().on_failure(exc_info, send_failed_event=blames_first)
        else:
            lost = "A process was lost while it served a message for %s: %s"
            logger.error(lost, self.name, failure.summary)
            self.acknowledge()
        failed = {"exception": failure.summary, "traceback": ""}
        if work.task and work.carried_id and self.eventer:
            self.eventer.send("task-failed", uuid=work.carried_id, **failed)
        if not blames_first and work.first_ended_well:
            self.send_event("task-succeeded", result="'its process was lost later'", runtime=0)
        elif not blames_first:
            self.send_event("task-failed", **failed)


def on_task_unknown(sender: Any, message: Any, **_: Any) -> None:
    """Has a node's message sent again when this worker has discarded it for lack of its task.

    During a deploy, old and new workers consume one queue, and only the new ones have a new task.
    The node's timer would find the message lost too, but only after more than a lease.
    """
    kwargs = None
    # The message may be anybody's, in any format.
    with suppress(Exception):
        kwargs = message.decode()[1]
    if kwargs and message_format.is_node(kwargs) and (host := hosts.get(sender.hostname)):
        entries = message_format.entries(kwargs)
        pause = _pauses.get(entries[0].dispatch_id, _FIRST_PAUSE)
        _pauses[entries[0].dispatch_id] = min(
            pause * _PAUSE_GROWTH, host.runtime.scheduler.settings.lease / 2
        )
        sender.timer.call_after(pause, host.report, (partial(delivery.discarded, entries=entries),))
