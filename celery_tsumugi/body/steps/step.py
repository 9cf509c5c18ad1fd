"""Implements `Step`, the ``step`` of a workflow and of ``context()``."""

from collections.abc import Callable, Coroutine, Mapping
from contextvars import copy_context
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NoReturn, ParamSpec, TypeVar, overload

from celery_tsumugi.body.attempt import Attempt, Halt, Scope, current_scope
from celery_tsumugi.body.coroutines import current_branch, run_to_end
from celery_tsumugi.body.steps import caught, functions, waits
from celery_tsumugi.body.steps.aio import AsyncStep
from celery_tsumugi.body.steps.functions import Call
from celery_tsumugi.body.steps.replay import Replay
from celery_tsumugi.body.steps.waits import Message
from celery_tsumugi.body.threads import MAX_THREADS, Threads
from celery_tsumugi.definition import binding
from celery_tsumugi.definition.runnable import Runnable
from celery_tsumugi.engine.nodes.attempts import TIMED_OUT
from celery_tsumugi.engine.nodes.journal import expect_clean_ups
from celery_tsumugi.errors import (
    AttemptTimeoutError,
    EventTimeoutError,
    InvalidInputError,
    NonRecoverableError,
)
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.names import Duration, Id
from celery_tsumugi.model.outcomes import Succeeded, Suspended, merge

P = ParamSpec("P")
R = TypeVar("R")
J = TypeVar("J")


class Step:
    """Each call is known by its name, which must be unique within one pass of the function."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._replay = Replay.of(attempt)

    @cached_property
    def aio(self) -> AsyncStep:
        """The same steps, to be awaited."""
        return AsyncStep(self._replay)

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
        return self._take(self._replay.enter(name), functions.do, Call.of(fn, args, kwargs))

    def parallel(self, steps: Mapping[str, Callable[[], R]]) -> dict[str, R]:
        """Runs steps on threads. If one fails, the others finish and are stored first."""
        replay, outer = self._replay, self._replay.scope
        outer.raise_halt()
        with self._attempt.lock:
            replay.catching.before_step()
        scopes = {name: Scope(outer.name, outer=outer) for name in steps}

        def run(name: str) -> R:
            scopes[name].branch = current_branch()
            current_scope.set(scopes[name])
            return self.do(name, steps[name])

        with Threads(min(MAX_THREADS, len(steps) or 1), self._attempt.task) as pool:
            futures = {name: pool.submit(copy_context().run, run, name) for name in steps}
        failed = [each for scope in scopes.values() for each in replay.catching.take_over(scope)]
        halts = {n: h for n, f in futures.items() if isinstance(h := f.exception(), Halt)}
        if halts:
            outcome = merge([halt.outcome for halt in halts.values()])
            if isinstance(outcome, Suspended):
                # This attempt goes on after the sleep, and must not run them again.
                for name, error in failed:
                    replay.store(name, "failed", caught.dump(error))
                calls = (Call.of(steps[name], (), {}) for name in halts)
                are_children = all(functions.is_child(replay, call) for call in calls)
                outcome = replace(outcome, awaits_all=are_children)
            replay.halt(outcome)
        outer.skipped = any(scope.skipped for scope in scopes.values())
        for future in futures.values():
            # `result` would overlook an error that is falsy, as one with a length of 0 is.
            if (raised := future.exception()) is not None:
                raise raised
        return {name: future.result() for name, future in futures.items()}

    def wait(self, name: str, duration: Duration) -> None:
        """Sleeps without holding a worker."""
        self._take(self._replay.enter(name), waits.sleep_for, duration)

    def wait_until(self, name: str, when: datetime) -> None:
        self._take(self._replay.enter(name), waits.sleep_until, when)

    def wait_for_event(self, name: str, timeout: Duration | None = None) -> Any:
        """Gives the value of ``run.send(name, value)``, which may have come earlier."""
        return self._take(self._replay.enter(name, may_wait_again=True), waits.event, name, timeout)

    def receive(self, name: str, *topics: Id, timeout: Duration | None = None) -> Message:
        """Takes the oldest unread message of these topics, which ``run.post`` has posted."""
        full = self._replay.enter(name, may_wait_again=True)
        message: Message = self._take(full, waits.message, topics, timeout)
        return message

    def restart(self, input: Any = None) -> NoReturn:
        """Ends this run, and begins a fresh one with this input under the same id."""
        replay, node, registry = self._replay, self._attempt.node, self._attempt.registry
        replay.scope.raise_halt()
        workflow = registry.workflow(node.task)
        if workflow is None or not node.is_main or replay.scope.name:
            misplaced = (
                "restart() is for the own function of a workflow that is a run of its own. "
                "In a flow, declare the workflow with f.subflow."
            )
            replay.fail(NonRecoverableError(misplaced))
        replay.halt_unless_running()
        try:
            launch = binding.launch_runnable(registry, workflow, workflow.validate(input))
        except InvalidInputError as error:
            replay.fail(error)
        spawned, undoable = list(self._attempt.spawned.values()), bool(self._attempt.clean_ups)
        replay.halt(Succeeded("null", spawned, undoable, restart=launch))

    def on_abort(
        self, name: str, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Registers clean-up for a cancel or a deadline. Such steps run once, last first."""
        replay = self._replay
        if not callable(fn):
            raise InvalidInputError(f"on_abort({name!r}) takes a function, not {fn!r}")
        if replay.scope.name:
            raise NonRecoverableError(
                f"on_abort({name!r}) is inside a step, where a replay would not find it; "
                "call it from the workflow's own function"
            )
        full = replay.enter(name)
        replay.leave(full)
        if full not in replay.stored:
            if replay.scope.skipped:
                # The work that it would undo was never done.
                return
            replay.store(full, "clean-up", also=expect_clean_ups)
        self._attempt.clean_ups[full] = partial(self._clean_up, full, partial(fn, *args, **kwargs))

    def _take(self, name: str, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return step(self._replay, name, *arguments)
        except Exception as error:
            if step is functions.do or isinstance(error, EventTimeoutError):
                self._replay.catching.note(name, error)
            raise
        finally:
            self._replay.leave(name)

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
            functions.call_and_store(replay, name, partial(_for_effect, call))
        except Exception as error:
            replay.store(name, "raised", caught.dump(error))
            return f"clean-up {name!r} failed: {Failure.of(error).text}"
        return None


def _for_effect(call: Callable[[], object]) -> None:
    run_to_end(call())
