"""Reports what a pool process cannot: that it died, ran out of time, or was revoked.

`NodeRequest` is mixed into each task's request class, and runs in the worker's event loop, which
must never wait for the store. Celery's own handling of a death calls the task's hooks, and those
need the real arguments from the store. So for a node that handling runs in a background thread.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cache, partial
from typing import Any, Protocol

from celery import Task, signals
from celery.exceptions import Reject, Terminated, TimeLimitExceeded, WorkerLostError
from celery.utils.imports import symbol_by_name
from celery.worker.request import Request

from celery_tsumugi import compat
from celery_tsumugi.body.execution import NotNeeded
from celery_tsumugi.broker import message_format
from celery_tsumugi.definition.canvas.serializing import encode_exception
from celery_tsumugi.engine.cluster import deaths, delivery
from celery_tsumugi.engine.cluster.deaths import Death
from celery_tsumugi.errors import TsumugiError
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.messages import EXPIRED, REVOKED, TERMINATED, Entry
from celery_tsumugi.model.outcomes import Lost, Outcome, Stopped, TimedOut
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.scheduler.session import Rule
from celery_tsumugi.worker import losses, turns
from celery_tsumugi.worker.announcing import NO_RESULT, AlreadyRejected
from celery_tsumugi.worker.background import Background
from celery_tsumugi.worker.pool import WORKER_INFO, Limits, WorkerInfo
from celery_tsumugi.worker.pool_monitor import stopped, store_saved_result
from celery_tsumugi.worker.scratchpads import SCRATCHPAD, Hand, Scratchpad, Scratchpads

logger = logging.getLogger("celery_tsumugi")

_NO_ARGUMENTS = "Hooks of %s get no arguments: %s"

# Celery's own handling of an end, for the request that it is given.
Handling = Callable[["NodeRequest"], object]


class Host(Protocol):
    """A running worker."""

    boot: str
    background: Background
    # None unless tasks run in processes of their own.
    scratchpads: Scratchpads | None
    # Its tasks run in threads or greenlets of this process.
    is_one_process: bool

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


class NodeRequest(compat.Request):
    on_reject: Callable[[object, object, bool], None]
    entries: Sequence[Entry] = ()
    # The worker's lease lists them while it holds this message. Empty for a task outside runs.
    dispatch_ids: Sequence[str] = ()
    _is_node = _has_died = False
    # The time limits of each body. The pool gets longer ones for the whole message.
    _limits: Limits = None, None
    _scratchpad: Scratchpad | None = None
    # After a death: whose body was running, and how far the message's own node had come.
    _blamed: "NodeRequest | None" = None
    _has_carried = _own_ended_well = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if message_format.is_node(self.kwargs):
            self.entries, self._is_node = message_format.entries(self.kwargs), True
            self.dispatch_ids = [entry.dispatch_id for entry in self.entries]
        elif self.type == message_format.ADVANCE:
            self.dispatch_ids = [self.id]
        if self.dispatch_ids:
            self._prepare(hosts[self.hostname])

    def _prepare(self, host: Host) -> None:
        info = host.worker_info(self)
        self.request_dict[WORKER_INFO], self._limits = tuple(info), info.limits
        if self.entries and info.may_carry:
            self.time_limits = [limit and limit + turns.SLACK for limit in info.limits]
        if self.entries and host.is_one_process:
            self.request_dict[SCRATCHPAD] = self._scratchpad = Scratchpad.for_one_message()

    @property
    def store_errors(self) -> bool:
        """The run may yet repeat a lost task, so it decides what the backend shows."""
        return not self._is_node and super().store_errors

    # What its process is doing now.

    @property
    def process(self) -> deaths.Process:
        host = hosts[self.hostname]
        # Under gevent, `worker_pid` names a greenlet.
        return host.boot, self.dispatch_ids[0], self.worker_pid if host.scratchpads else None

    def _find_scratchpad(self) -> Scratchpad | None:
        shared = hosts[self.hostname].scratchpads
        return (
            shared.written_by(self.worker_pid) if shared and self.worker_pid else self._scratchpad
        )

    def hand(self) -> tuple[Hand, float]:
        """Also gives the seconds for which its current body has run, or zero."""
        if scratchpad := self._find_scratchpad():
            # In this order, a long time cannot be paired with the hand of an earlier body.
            now, began, hand = time.monotonic(), scratchpad.body_began[0], scratchpad.hand.read()
            if hand and hand.dispatch_id == self.dispatch_ids[0]:
                return hand, began and max(now - began, 1e-9)
        return Hand(self.dispatch_ids[0]), 0

    def info(self, safe: bool = False) -> dict[str, Any]:
        """``inspect`` shows the node that is running. Only its arguments' reprs are at hand."""
        info: dict[str, Any] = super().info(safe or self._is_node)
        hand, seconds = self.hand() if self.entries else (None, 0)
        if hand and hand.is_carried:
            info |= {"id": hand.task_id, "type": hand.task}
            info |= zip(("name", "args", "kwargs"), hand.shown, strict=True)
            info["time_start"] = time.time() - seconds
        return info

    def terminate(self, pool: Any, signal: Any = None) -> None:
        if not (self.entries and self.time_start):
            super().terminate(pool, signal)
            return
        # With no body begun, the process is still claiming the message's own node.
        self.terminate_if(
            lambda hand, seconds: not hand.node or bool(seconds and not hand.is_carried),
            pool,
            signal,
        )

    def terminate_if(self, is_meant: Callable[[Hand, float], bool], pool: Any, signal: Any) -> None:
        """Spares a process that has gone on to another node."""
        has_process = hosts[self.hostname].scratchpads is not None
        with (
            suppress(ProcessLookupError),
            stopped(self.worker_pid) if has_process else nullcontext(),
        ):
            if is_meant(*self.hand()):
                super().terminate(pool, signal)

    # How it has ended.

    def on_timeout(self, soft: bool, timeout: float) -> None:
        timeout = self._limits[soft] or timeout
        if soft and self.entries and (hand := self.hand()[0]).is_carried:
            compat.log_soft_timeout(timeout, hand.task, hand.task_id)
        elif soft or not self.dispatch_ids:
            super().on_timeout(soft, timeout)
        else:
            self._died(_timed_out(TimeLimitExceeded(timeout)), lambda r: r.on_hard_timeout(timeout))

    def on_failure(
        self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False
    ) -> None:
        def handle(request: NodeRequest) -> None:
            request._pass_on_failure(exc_info, send_failed_event, return_ok)

        error = compat.exception_in(exc_info)
        if self.entries and isinstance(error, NotNeeded):
            # Celery sends none, so monitors would show the task as started for ever.
            self.send_event("task-succeeded", result=NO_RESULT, runtime=0)
        elif isinstance(error, AlreadyRejected):
            # The pool process has sent the event.
            self.eventer = None
            self.reject()
        elif self.entries and isinstance(error, Reject):
            self._on_rejection(error, partial(handle, self))
            return
        # With `return_ok`, the tracer has returned, so the outcome is stored.
        if not self.dispatch_ids or return_ok or isinstance(error, Terminated):
            handle(self)
            return
        if isinstance(error, TimeLimitExceeded):
            error.args = (self._limits[0],) if self._limits[0] else error.args
            self._died(_timed_out(error), handle)
            return
        failure = Failure.of(error)
        lost = Lost(f"its worker process was lost ({failure.summary})")
        if isinstance(error, MemoryError):
            # Celery raises it here, to stop the worker.
            self._died(lost, lambda request: None)
            handle(self)
        else:
            is_loss = bool(self.entries) and isinstance(error, WorkerLostError | SystemExit)
            self._died(lost, handle, failure if is_loss else None)

    def _on_rejection(self, error: Reject, go_on: Callable[[], object]) -> None:
        """Has Celery handle a `Reject` of a task with its own request class or strategy.

        Handlers of `task_failure` need the arguments, which only a background thread may read.
        """
        reject = self.on_reject

        def never_requeue(log: object, errors: object, requeue: bool) -> None:
            """Acknowledges in place of a requeue, since the run sends the node again itself."""
            if requeue:
                self.on_ack(log, errors)
            else:
                reject(log, errors, requeue)

        self.on_reject = never_requeue
        if error.requeue or not signals.task_failure.receivers:
            go_on()
        else:
            self.mark_ready()
            self._go_on_with_arguments("rejected", go_on)

    def _pass_on_failure(self, *how: Any) -> None:
        super().on_failure(*how)

    def on_cancelled(self, handle: Handling) -> None:
        if self.dispatch_ids:
            self._died(Lost(f"worker {self.hostname} gave up the task"), handle)
        else:
            handle(self)

    def on_revoked(self, handle: Handling, terminated: bool, expired: bool) -> None:
        if self.dispatch_ids and terminated:
            self._died(Stopped(TERMINATED), handle)
            return
        if self.entries:
            report = hosts[self.hostname].report
            # A batch expires together, but each node has an id of its own.
            refused, rest = (self.entries, ()) if expired else (self.entries[:1], self.entries[1:])
            state = NodeState.FAILED if expired else NodeState.CANCELLED
            failure = Failure(EXPIRED if expired else REVOKED)
            report(partial(delivery.refused, entries=refused, state=state, failure=failure))
            if rest:
                report(partial(delivery.hand_back, entries=rest, are_short=True))
        if not (self.entries and signals.task_revoked.receivers):
            handle(self)
            return
        self._go_on_with_arguments("revoked", self.discard(expired=expired))

    def _go_on_with_arguments(self, topic: str, go_on: Callable[[], object]) -> None:
        host = hosts[self.hostname]

        def read_first() -> None:
            try:
                self._take_arguments(losses.arguments_of(host.runtime, self.entries[0]))
            except TsumugiError as error:
                logger.warning(_NO_ARGUMENTS, self.task.name, error)
            finally:
                go_on()

        if not host.background.submit(topic, read_first):
            go_on()

    def _take_arguments(self, stored: message_format.Arguments) -> None:
        self.set_arguments(*message_format.with_additions(self.request_dict["kwargs"], *stored))

    def _died(self, outcome: Outcome, handle: Handling, loss: Failure | None = None) -> None:
        """Reports the death, once, and has Celery go on with it in the background."""
        host, topic = hosts[self.hostname], f"task {self.id}"
        self.mark_ready()
        if not self._has_died:
            self._has_died = True
            (hand, seconds), note = self.hand(), None
            if scratchpad := self._find_scratchpad():
                note = scratchpad.note.take()
                scratchpad.hand.wipe()
                scratchpad.body_began[0] = scratchpad.callback_began[0] = 0
            calling = note.ref if note and not note.token else None
            death = Death(*self.process, outcome, self.entries, hand.claimed, hand.entries, calling)
            if loss and loss.type == WorkerLostError.__name__ and host.scratchpads:
                # After any other end, the process may still be running.
                death = death._replace(last_token=hand.token or None)
            if note and note.token:
                host.report(partial(store_saved_result, note))
            find = partial(
                losses.last_work, host.runtime, death, hand, note, is_in_body=seconds > 0
            )
            self._has_carried = hand.is_carried
            host.background.submit(topic, partial(self._report_death, host, death, find))
        host.background.submit(topic, partial(self._announce, handle, loss))

    def _report_death(self, host: Host, death: Death, find: Callable[[], losses.LastWork]) -> None:
        self._blamed = None if self._has_carried else self
        try:
            if self.entries:
                self._blame(host.runtime, find())
        except TsumugiError as error:
            logger.warning(_NO_ARGUMENTS, self.task.name, error)
        finally:
            host.report(partial(deaths.report, death=death))

    def _blame(self, runtime: Runtime, work: losses.LastWork) -> None:
        self._own_ended_well = work.own_ended_well
        if work.running and not work.is_own:
            self._blamed = blamed = losses.stand_in(runtime, self, work.running, work.arguments)
            blamed._is_node = blamed.request_dict[message_format.LOST_NODE] = True
            return
        self._blamed = self if work.running else None
        self.request_dict[message_format.LOST_NODE] = True
        self._take_arguments(work.arguments)

    def _announce(self, handle: Handling, loss: Failure | None) -> None:
        blamed = self._blamed
        if blamed is self or not (blamed or loss or self._has_carried):
            handle(self)
            return
        if blamed:
            handle(blamed)
        elif loss:
            lost = "A process was lost while it served a message for %s: %s"
            logger.error(lost, self.name, loss.summary)
        self.acknowledge()
        if self._has_carried:
            # The pool has sent the event for the end of the message's own node.
            return
        if self._own_ended_well:
            self.send_event("task-succeeded", result="'its process was lost later'", runtime=0)
        else:
            self.send_event("task-failed", exception=loss and loss.summary, traceback="")
