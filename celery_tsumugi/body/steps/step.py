"""Implements `Step`, the ``step`` of a workflow and of ``context()``.

A step that is a task or a flow runs as a child node, while the workflow is suspended.
"""

import math
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context
from datetime import datetime
from functools import partial
from typing import Any, ParamSpec, TypeVar, overload

from celery.exceptions import Ignore, Reject, Retry

from celery_tsumugi import telemetry
from celery_tsumugi.body.attempt import Attempt, Halt, Scope, current_scope
from celery_tsumugi.body.coroutines import run_to_end
from celery_tsumugi.body.steps import caught
from celery_tsumugi.body.steps.replay import Replay
from celery_tsumugi.codec import callables, restoring
from celery_tsumugi.codec.digests import digest
from celery_tsumugi.codec.values import Stored, decode
from celery_tsumugi.definition import binding
from celery_tsumugi.definition.registry import as_runnable, is_signature, is_task, kind_of
from celery_tsumugi.definition.runnable import Runnable, refusing
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import journal, transitions
from celery_tsumugi.engine.nodes.attempts import TIMED_OUT
from celery_tsumugi.engine.nodes.results import results_of
from celery_tsumugi.engine.runs import events
from celery_tsumugi.errors import (
    AttemptTimeoutError,
    EventTimeoutError,
    InvalidInputError,
    NonRecoverableError,
    StepFailedError,
)
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.names import Duration, check_seconds, check_time, is_id
from celery_tsumugi.model.outcomes import Outcome, Suspended
from celery_tsumugi.model.records import NodeRecord, StepRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.states import NodeState

P = ParamSpec("P")
R = TypeVar("R")
J = TypeVar("J")

_MAX_THREADS = 32


class Step:
    """Each call is known by its name, which must be unique within one pass of the function."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._replay = Replay(attempt)

    # fmt: off
    @overload
    def do(self, name: str, fn: Runnable[J, R], input: J | Mapping[str, Any] = ..., /) -> R: ...
    @overload
    def do(
        self, name: str, fn: Callable[P, Coroutine[Any, Any, R]], /,
        *args: P.args, **kwargs: P.kwargs,
    ) -> R: ...
    @overload
    def do(self, name: str, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    # fmt: on
    def do(self, name: str, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs ``fn`` once and remembers its result. A task, canvas or flow is a child node."""
        if type(fn) is partial:
            fn, args, kwargs = fn.func, fn.args + args, fn.keywords | kwargs
        full, record = self._replay.enter(name)
        if self._replay.skips(record):
            return _not_run(full)
        if record and record.kind == "raised":
            raise caught.load(record.value or "")
        try:
            if record and record.kind == "failed":
                self._raise_again(record)
            # An aborted run starts no child, so a clean-up calls a task like any function.
            is_sent = is_task(fn) or is_signature(fn)
            if (is_sent and not self._replay.is_cleaning_up) or as_runnable(fn):
                return _run_as_child(self._replay, full, record, fn, Args(*args, **kwargs))
            was_stored = record is not None and record.kind == "done"
            if record is None or not was_stored:
                record = self._call(full, partial(fn, *args, **kwargs))
        except (Retry, Ignore, Reject):
            # No failure to remember: the step runs again if the task does.
            raise
        except Exception as error:
            self._replay.scope.raised.append((full, error))
            raise
        hint, what = callables.return_hint(fn), f"step {full!r}'s result"
        return restoring.rebuild(Stored(record.value), hint, what, was_accepted=was_stored)

    def parallel(self, steps: Mapping[str, Callable[[], R]]) -> dict[str, R]:
        """Runs steps on threads. If one fails, the others finish and are stored first."""
        outer = self._replay.scope
        outer.raise_halt()
        self._replay.store_caught()
        scopes = {name: Scope(outer.name) for name in steps}
        requests = self._attempt.task.request_stack
        request = requests.top

        def run(name: str) -> R:
            current_scope.set(scopes[name])
            # Celery keeps `self.request` by thread, and `self.retry()` needs it.
            requests.push(request)
            try:
                return self.do(name, steps[name])
            finally:
                requests.pop()

        with ThreadPoolExecutor(min(_MAX_THREADS, len(steps) or 1), "tsumugi-step") as pool:
            futures = {name: pool.submit(copy_context().run, run, name) for name in steps}
        raised = [each for scope in scopes.values() for each in scope.raised]
        halts = [h for f in futures.values() if isinstance(h := f.exception(), Halt)]
        if halts:
            outcome = _merged([halt.outcome for halt in halts])
            # This attempt goes on after the sleep, and must not run them again.
            for name, error in raised if isinstance(outcome, Suspended) else ():
                self._replay.store(name, "failed", caught.dump(error))
            self._replay.halt(outcome)
        outer.raised += raised
        outer.skipped = any(scope.skipped for scope in scopes.values())
        return {name: future.result() for name, future in futures.items()}

    def wait(self, name: str, duration: Duration) -> None:
        """Sleeps without holding a worker."""
        with refusing(InvalidInputError, f"step {name!r}"):
            seconds = check_seconds(duration, "the duration", zero=True)
        self._sleep(name, self._attempt.now + seconds)

    def wait_until(self, name: str, when: datetime) -> None:
        with refusing(InvalidInputError, f"step {name!r}"):
            wake_at = check_time(when, "the time")
        self._sleep(name, wake_at)

    def wait_for_event(self, name: str, timeout: Duration | None = None) -> Any:
        """Gives the value of ``run.send(name, value)``, which may have come earlier."""
        with refusing(InvalidInputError, f"step {name!r}"):
            seconds = math.inf if timeout is None else check_seconds(timeout, "timeout", zero=True)
        replay, attempt = self._replay, self._attempt
        full, record = replay.enter(name)
        if replay.skips(record):
            return _not_run(full)
        epoch = str(attempt.node.run.epoch)
        if record and record.kind == "timed out" and record.value not in (None, epoch):
            # No step has followed the timeout, so a resume waits anew.
            record = None
        if record is None or record.kind == "waiting":
            replay.halt_unless_running()
            due = record.at if record else attempt.now + seconds
            until = record.at if record else None
            value = attempt.commit(lambda d, node: events.received(d, node.run.id, name, until))
            if value is not None or attempt.now >= due:
                _trace_wait(record, attempt.now)
            if value is not None:
                record = replay.store(full, "done", value, also=partial(journal.note_event, name))
            elif attempt.now >= due:
                record = replay.store(full, "timed out", epoch)
            else:
                if record is None:
                    replay.store(full, "waiting", repr(attempt.now), at=due)
                self._replay.halt(Suspended(None if due == math.inf else due, events=[name]))
        if record.kind == "timed out":
            error = EventTimeoutError(f"timed out waiting for the event {name!r}")
            if record.value is not None:
                replay.scope.raised.append((full, error))
            raise error
        return decode(record.value)

    def on_abort(
        self, name: str, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Registers clean-up for a cancel or a deadline. Such steps run once, last first."""
        if not callable(fn):
            raise InvalidInputError(f"on_abort({name!r}) takes a function, not {fn!r}")
        if self._replay.scope.name:
            raise NonRecoverableError(
                f"on_abort({name!r}) is inside a step, where a replay would not find it; "
                "call it from the workflow's own function"
            )
        full, record = self._replay.enter(name)
        if record is None and self._replay.scope.skipped:
            # The work that it would undo was never done.
            return
        if record is None:
            self._replay.store(full, "clean-up", also=journal.expect_clean_ups)
        self._attempt.clean_ups[full] = partial(self._clean_up, full, partial(fn, *args, **kwargs))

    def _clean_up(self, name: str, call: Callable[[], object]) -> str | None:
        """Runs one clean-up, with the whole timeout to itself. Returns its error, if any."""
        replay, attempt = self._replay, self._attempt
        replay.searching, record = False, replay.stored[name]
        if record.kind != "clean-up":
            return None
        try:
            if attempt.timeout_at is not None:
                timeouts = str(attempt.node.failures)
                if record.value not in (None, timeouts):
                    raise AttemptTimeoutError(TIMED_OUT)
                replay.store(name, "clean-up", timeouts)
                attempt.heartbeat()
            self._call(name, partial(_for_effect, call))
        except Exception as error:
            replay.store(name, "raised", caught.dump(error))
            return f"clean-up {name!r} failed: {Failure.of(error).text}"
        return None

    def _call(self, name: str, call: Callable[[], object]) -> StepRecord:
        self._replay.halt_unless_running()
        scope = Scope(name)
        outer = current_scope.set(scope)
        tracing = telemetry.tracing()
        try:
            with tracing.step(name) if tracing else nullcontext():
                value = run_to_end(call())
        finally:
            current_scope.reset(outer)
            if scope.halt:
                self._replay.halt(scope.halt.outcome)
        try:
            text = self._attempt.encode_result(value, f"the result of step {name!r}")
        except InvalidInputError as error:
            # Stored at once, since the workflow may turn it into an error that is retried.
            self._replay.store(name, "failed", caught.dump(error))
            raise
        return self._replay.store(name, "done", text)

    def _raise_again(self, failed: StepRecord) -> None:
        """A failure holds for the rest of its attempt, and an unstorable result until a resume."""
        attempt, error = self._attempt, caught.load(failed.value or "")
        if failed.at >= (attempt.node.attempt_at or 0) or attempt.is_unstorable_result(error):
            raise error

    def _sleep(self, name: str, wake_at: float) -> None:
        full, record = self._replay.enter(name)
        if self._replay.skips(record) or (record and record.kind == "done"):
            return
        self._replay.halt_unless_running()
        wake_at = record.at if record else wake_at
        if self._attempt.now >= wake_at:
            self._replay.store(full, "done")
            _trace_wait(record, self._attempt.now)
            return
        if record is None:
            self._replay.store(full, "sleeping", repr(self._attempt.now), at=wake_at)
        self._replay.halt(Suspended(wake_at))


def _not_run(name: str) -> caught.MissingValue:
    return caught.MissingValue(f"step {name!r} has no result: it is newer than this aborted run")


def _trace_wait(record: StepRecord | None, now: float) -> None:
    """While a step waits, its value is the time at which it began."""
    if record and (tracing := telemetry.tracing()):
        tracing.slept(record.name, decode(record.value), now)


def _for_effect(call: Callable[[], object]) -> None:
    run_to_end(call())


def _merged(outcomes: list[Outcome]) -> Outcome:
    """Whatever ends the attempt outranks a suspension; suspensions end at the first wake."""
    waits = [outcome for outcome in outcomes if isinstance(outcome, Suspended)]
    if len(waits) < len(outcomes):
        return next(outcome for outcome in outcomes if not isinstance(outcome, Suspended))
    return Suspended(
        min((wait.until for wait in waits if wait.until is not None), default=None),
        [name for wait in waits for name in wait.events],
        [key for wait in waits for key in wait.children],
        [job for wait in waits for job in wait.starts],
    )


class FinalStepError(StepFailedError, NonRecoverableError):
    """Only a resume runs the step again: it may have had its effect, or was ended on purpose."""


def _child_key(step_name: str) -> str:
    return step_name if is_id(step_name) else f"step-{digest(step_name)[:16]}"


def _run_as_child(
    replay: Replay, name: str, record: StepRecord | None, target: Any, given: Args[...]
) -> Any:
    attempt, registry, key = replay.attempt, replay.attempt.registry, _child_key(name)
    kind = kind_of(target)
    rebuild = partial(registry.rebuild_result, registry.name_of(target), kind)
    if record and record.kind == "done" and record.value:
        return rebuild(Stored(record.value))
    result: Any
    child, result = attempt.commit(partial(_read_child, key)) or (None, None)
    if child and child.state in (NodeState.COMPLETED, NodeState.SKIPPED):
        # A flow's or a canvas's result may be huge, so it stays where it is.
        is_own = kind is Kind.TASK and isinstance(result, Stored)
        copy = result.text or "null" if is_own else None
        if not (record and record.kind == "done"):
            replay.store(name, "done", copy)
        return rebuild(result)
    replay.halt_unless_running()
    if child and not child.finished:
        replay.halt(Suspended(children=[key]))
    if child:
        message = f"step {name!r} failed: {child.error.text if child.error else child.state}"
        if attempt.commit(lambda draft, _: not transitions.may_restart(draft, child)):
            raise FinalStepError(message)
        if child.started_in == attempt.node.attempts:
            raise StepFailedError(message)
    value = _input_of(name, given) if as_runnable(target) else given
    job = binding.child_job(registry, key, target, value, {})
    if record is None:
        replay.store(name, "child")
    replay.halt(Suspended(children=[key], starts=[job]))


def _input_of(name: str, given: Args[...]) -> object:
    if given.kwargs or len(given.args) > 1:
        raise InvalidInputError(
            f"step {name!r}: a flow or a workflow takes one argument, its input"
        )
    return given.args[0] if given.args else None


def _read_child(key: str, draft: Draft, node: NodeRecord) -> tuple[NodeRecord | None, Any]:
    child_id = node.child_id(key)
    child = draft.records.find(node.run, child_id)
    return child, results_of(draft, [child])[0] if child else None
