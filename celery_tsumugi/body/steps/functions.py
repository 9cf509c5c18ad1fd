"""Runs a step of ``do``: gives what is stored for it, or calls its function and stores that."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from celery_tsumugi import telemetry
from celery_tsumugi.blocks import contextmanager
from celery_tsumugi.body.attempt import Scope, current_scope
from celery_tsumugi.body.coroutines import current_branch, run_to_end
from celery_tsumugi.body.steps import caught, children
from celery_tsumugi.body.steps.missing import MissingValue
from celery_tsumugi.body.steps.replay import Replay
from celery_tsumugi.codec import callables, restoring
from celery_tsumugi.codec.values import Stored
from celery_tsumugi.definition.registry import as_runnable, is_signature, is_task
from celery_tsumugi.errors import InvalidInputError
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.records import StepRecord


class Call(NamedTuple):
    fn: Any
    arguments: Args[...]

    @classmethod
    def of(cls, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        if type(fn) is partial:
            fn, args, kwargs = fn.func, fn.args + args, fn.keywords | kwargs
        return cls(fn, Args(*args, **kwargs))

    def make(self) -> Any:
        return self.fn(*self.arguments.args, **self.arguments.kwargs)


def do(replay: Replay, name: str, call: Call) -> Any:
    record = replay.stored.get(name)
    if replay.skips(record):
        return not_run(name)
    if record and (error := _stored_error(replay, record)) is not None:
        raise error
    if is_child(replay, call):
        return children.do(replay, name, call.fn, call.arguments)
    was_stored = record is not None and record.kind == "done"
    if record is None or not was_stored:
        record = call_and_store(replay, name, call.make)
    try:
        hint, what = callables.return_hint(call.fn), f"step {name!r}'s result"
        return restoring.rebuild(Stored(record.value), hint, what, was_accepted=was_stored)
    except Exception as error:
        replay.fail(error)


def needs_call(replay: Replay, name: str, call: Call) -> bool:
    """Tells whether `do` would call the function."""
    record = replay.stored.get(name)
    if replay.searching or is_child(replay, call):
        return False
    return record is None or not (record.kind == "done" or _holds(replay, record))


def not_run(name: str) -> MissingValue:
    return MissingValue(f"step {name!r} has no result: it is newer than this aborted run")


def call_and_store(replay: Replay, name: str, call: Callable[[], object]) -> StepRecord:
    replay.halt_unless_running()
    with inside(replay, name):
        value = run_to_end(call())
    return store_result(replay, name, value)


@contextmanager
def inside(replay: Replay, name: str) -> Iterator[None]:
    """Surrounds the code of a step. The steps that it takes are named after it."""
    scope = Scope(name, current_branch(), replay.scope)
    outer = current_scope.set(scope)
    tracing = telemetry.tracing()
    try:
        with tracing.step(name) if tracing else nullcontext():
            yield
    finally:
        current_scope.reset(outer)
        if scope.halt:
            replay.halt(scope.halt.outcome)


def store_result(replay: Replay, name: str, value: object) -> StepRecord:
    try:
        text = replay.attempt.encode_result(value, f"the result of step {name!r}")
    except InvalidInputError as error:
        # The step has had its effect, so it must not run again if this process is lost.
        replay.store(name, "failed", caught.dump(error))
        replay.fail(error)
    return replay.store(name, "done", text)


def is_child(replay: Replay, call: Call) -> bool:
    """An aborted run starts no child, so a clean-up calls a task like any function."""
    is_sent = is_task(call.fn) or is_signature(call.fn)
    return (is_sent and not replay.is_cleaning_up) or as_runnable(call.fn) is not None


def _holds(replay: Replay, record: StepRecord) -> bool:
    """A failure holds for the rest of its attempt, and an unstorable result until a resume."""
    if record.kind != "failed":
        return record.kind in ("raised", "uncaught")
    attempt = replay.attempt
    is_recent = record.at >= (attempt.node.attempt_at or 0)
    return is_recent or attempt.is_unstorable_result(caught.load(record.value or ""))


def _stored_error(replay: Replay, record: StepRecord) -> Exception | None:
    if not _holds(replay, record):
        return None
    try:
        error = caught.load(record.value or "")
    except Exception as trouble:
        replay.fail(trouble)
    if record.kind == "failed" and replay.attempt.is_unstorable_result(error):
        replay.fail(error)
    return error
