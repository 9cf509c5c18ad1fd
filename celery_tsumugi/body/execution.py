"""Calls a task's body for the worker, and records how it ended as the attempt's `Outcome`.

The run and Celery must agree. So `call` also returns or raises what Celery's tracer should see:
`Ignore` if the body was suspended, and an error if its result cannot be stored.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import datetime
from typing import Any, NoReturn

from celery.exceptions import Ignore, Reject, Retry
from celery.utils.time import maybe_make_aware

from celery_tsumugi import telemetry
from celery_tsumugi.body.attempt import Attempt, Halt
from celery_tsumugi.body.coroutines import run_to_end
from celery_tsumugi.body.steps.replay import Replay
from celery_tsumugi.body.timeouts import Interrupted, interrupting
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes.attempts import TIMED_OUT
from celery_tsumugi.errors import (
    AttemptTimeoutError,
    InvalidInputError,
    NonRecoverableError,
    UnstorableValueError,
)
from celery_tsumugi.model import keys
from celery_tsumugi.model.args import Args, encode_payload
from celery_tsumugi.model.failure import MAX_TRACEBACK, Failure, clip
from celery_tsumugi.model.outcomes import Outcome, Raised, Retried, Stopped, Succeeded, TimedOut
from celery_tsumugi.model.records import NodeRecord

logger = logging.getLogger("celery_tsumugi")

_ALTERNATIVES = {
    Ignore: "return a value, or raise NonRecoverableError to fail the node",
    Reject: "call self.retry(), or raise NonRecoverableError to fail the node",
    Retry: "call self.retry() and raise what it raises",
}


class IncompatibleInputError(NonRecoverableError):
    """A workflow's stored input is refused by this worker's input type."""


def call(attempt: Attempt, body: Callable[[], Any]) -> Any:
    tracing = telemetry.tracing()
    try:
        with tracing.node(attempt.node) if tracing else nullcontext():
            value = _run_with_timeout(attempt, body)
            attempt.outcome = _success(attempt, value)
    except Halt as halt:
        attempt.outcome = halt.outcome
        raise Ignore from None
    except Exception as error:
        attempt.outcome = outcome_of(attempt, error)
        if (effective := _effective_error(attempt, error)) is not error:
            raise effective from None
        raise
    return value


def _run_with_timeout(attempt: Attempt, body: Callable[[], Any]) -> Any:
    try:
        with interrupting(attempt):
            value = _clean_up(attempt, body) if attempt.node.undoing else _run(attempt, body)
    except (Halt, Interrupted, Exception) as error:
        if not attempt.is_late:
            raise
        # The traceback shows where the body was.
        raise AttemptTimeoutError(TIMED_OUT).with_traceback(error.__traceback__) from None
    if attempt.is_late:
        raise AttemptTimeoutError(TIMED_OUT)
    return value


def _run(attempt: Attempt, body: Callable[[], Any]) -> Any:
    try:
        value = run_to_end(body())
    except Exception:
        attempt.scope.raise_halt()
        raise
    except (BaseExceptionGroup, asyncio.CancelledError) as error:
        # A task group wraps a suspension. Otherwise it is a failure, and no dying worker.
        attempt.scope.raise_halt()
        raise RuntimeError(f"the task ended with {error!r}") from error
    attempt.scope.raise_halt()
    return value


def outcome_of(attempt: Attempt, error: BaseException) -> Outcome:
    if isinstance(error, AttemptTimeoutError) and attempt.is_late:
        return TimedOut(Failure.of(error))
    error = _effective_error(attempt, error)
    if attempt.retry is not None:
        return _retry(attempt, getattr(error, "exc", None) or error)
    recoverable = not _is_final(attempt, error)
    return Raised(
        Failure.of(error), recoverable, input_refused=isinstance(error, IncompatibleInputError)
    )


def _is_final(attempt: Attempt, error: BaseException | None) -> bool:
    return isinstance(error, NonRecoverableError) or attempt.is_unstorable_result(error)


def _effective_error(attempt: Attempt, error: BaseException) -> BaseException:
    """Celery's control exceptions have no meaning in a run, other than a true retry."""
    if isinstance(error, Retry) and _is_final(attempt, error.exc):
        attempt.retry = None
        cause: BaseException = error.exc
        return cause
    for kind, cure in _ALTERNATIVES.items():
        if isinstance(error, kind) and attempt.retry is None:
            refusal = NonRecoverableError(f"{kind.__name__} cannot be used in a run: {cure}")
            return refusal.with_traceback(error.__traceback__)
    return error


def _success(attempt: Attempt, value: object) -> Outcome:
    if attempt.retry is not None:
        return _retry(attempt, None)
    try:
        result = _encode_result(attempt, value)
    except InvalidInputError:
        # A workflow's result always counts, though its task inherits `task_ignore_result`.
        if not attempt.task.ignore_result or attempt.registry.workflow(attempt.task.name):
            raise
        result = "null"
    if attempt.spawned and attempt.node.children:
        _refuse_clash(attempt)
    return Succeeded(result, list(attempt.spawned.values()), undoable=bool(attempt.clean_ups))


def _encode_result(attempt: Attempt, value: object) -> str:
    what = f"the result of {attempt.task.name!r}"
    if value is attempt.dumped and value is not attempt.undumped:
        # Some models hold what only their own serializers can write.
        with suppress(UnstorableValueError):
            return attempt.encode_result(attempt.undumped, what)
    return attempt.encode_result(value, what)


def _refuse_clash(attempt: Attempt) -> None:
    def taken(draft: Draft, node: NodeRecord) -> list[str]:
        ids = [f"{node.id}:{key}" for key in attempt.spawned]
        draft.data.need(keys.node(node.run.id, child_id) for child_id in ids)
        return [child_id for child_id in ids if draft.records.peek(node.run, child_id)]

    if clashes := attempt.commit(taken):
        raise NonRecoverableError(f"{clashes[0]!r} names both a step and a spawned child")


def _retry(attempt: Attempt, cause: BaseException | None) -> Outcome:
    signature, registry = attempt.retry, attempt.registry
    options = signature.options
    due = attempt.now + (options.get("countdown") or 0)
    if eta := options.get("eta"):
        eta = datetime.fromisoformat(eta) if isinstance(eta, str) else eta
        due = maybe_make_aware(eta, registry.app.timezone).timestamp()
    known = registry.signature(attempt.task.name)
    try:
        payload = encode_payload(
            Args(*signature.args, **signature.kwargs),
            known.positional if known else ["input"],
            registry.settings.max_value_size,
            "the payload of the retry",
        )
    except Exception as error:
        return Raised(Failure.of(error), recoverable=False)
    queue = getattr(options.get("queue"), "name", options.get("queue"))
    failure = Failure.of(cause) if cause else Failure("the task asked for a retry")
    return Retried(failure, due, payload, queue)


def _clean_up(attempt: Attempt, body: Callable[[], Any]) -> NoReturn:
    """Replays the stored steps to find their clean-ups, and runs those."""
    cause, input_refused = "the replay did not come to its on_abort", False
    try:
        with suppress(Halt):
            _run(attempt, body)
    except Exception as error:
        cause += f", because of {Failure.of(error).summary}"
        input_refused = isinstance(error, IncompatibleInputError)
    attempt.scope.halt = None
    missing = Replay(attempt).missing_clean_ups()
    errors = [f"clean-up {name!r} did not run: {cause}" for name in missing]
    errors += filter(None, (clean_up() for clean_up in reversed(attempt.clean_ups.values())))
    if not errors:
        raise Halt(Stopped("the clean-ups have run"))
    text = clip("\n\n".join(errors), MAX_TRACEBACK)
    logger.warning("Run %s: %s", attempt.node.run.id, text)
    raise Halt(Raised(Failure(text), input_refused=input_refused))
