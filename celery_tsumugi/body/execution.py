"""Calls a task's body for the worker, and records how it ended as the attempt's `Outcome`.

The run and Celery must agree. So `call` also returns or raises what Celery's tracer should see:
`Ignore` if the body was suspended, and an error if its result cannot be stored.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from celery import states
from celery.exceptions import Ignore, Reject, Retry
from celery.utils.time import maybe_make_aware

from celery_tsumugi import telemetry
from celery_tsumugi.body import backend_states, canvas
from celery_tsumugi.body.attempt import Attempt, Halt
from celery_tsumugi.body.coroutines import run_to_end
from celery_tsumugi.body.steps.replay import Replay
from celery_tsumugi.body.timeouts import Interrupted, within_timeout
from celery_tsumugi.definition.canvas.serializing import encode_exception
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
from celery_tsumugi.model.outcomes import (
    Backend,
    Ignored,
    Outcome,
    Raised,
    Requeued,
    Retried,
    Stopped,
    Succeeded,
    Suspended,
    TimedOut,
)
from celery_tsumugi.model.records import NodeRecord

logger = logging.getLogger("celery_tsumugi")

_NOT_CALLED = "Celery's tracer did not call the task"
_BARE_RETRY = "Retry cannot be used in a run: call self.retry() and raise what it raises"


class NotNeeded(Ignore):  # type: ignore[misc]
    """For the tracer and the main process: a message has ended with no end of its task."""


class IncompatibleInputError(NonRecoverableError):
    """A workflow's stored input is refused by this worker's input type."""


def call(attempt: Attempt, body: Callable[[], Any]) -> Any:
    try:
        if (tracing := telemetry.tracing()) is None:
            return _to_success(attempt, body)
        with tracing.node(attempt.node):
            return _to_success(attempt, body)
    except Halt as halt:
        attempt.outcome = halt.outcome
        if attempt.replay and isinstance(halt.outcome, Suspended):
            attempt.replay.keep_for_next_pass()
        raise NotNeeded from None
    except Exception as error:
        attempt.outcome = outcome_of(attempt, error)
        if isinstance(attempt.outcome, Raised | TimedOut) and not isinstance(
            error, Ignore | Reject
        ):
            backend_states.hand_back_errbacks(attempt)
        if (effective := _effective_error(attempt, error)) is not error:
            raise effective from None
        raise


def _to_success(attempt: Attempt, body: Callable[[], Any]) -> Any:
    value = canvas.with_canvas(attempt, partial(_run_with_timeout, attempt, body))
    attempt.outcome = _success(attempt, value)
    return value


def conclude(attempt: Attempt, error: BaseException | None) -> Outcome:
    """Gives the outcome once the tracer has returned. ``error`` is what that has caught."""
    # With no outcome, the body was not reached: `before_start` has raised.
    outcome = attempt.outcome or outcome_of(attempt, error or InvalidInputError(_NOT_CALLED))
    if attempt.celery.linked:
        try:
            outcome = canvas.complete(attempt, outcome)
        except InvalidInputError:
            logger.exception("The errbacks of %s cannot be sent.", attempt.task.name)
    return backend_states.complete(attempt, outcome, error)


def _run_with_timeout(attempt: Attempt, body: Callable[[], Any]) -> Any:
    try:
        run = _clean_up if attempt.node.undoing else _run
        value = within_timeout(attempt, partial(run, attempt, body))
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
    except Exception as error:
        _raise_ours(attempt)
        if attempt.replay and not attempt.node.undoing:
            attempt.replay.catching.release(error)
        raise
    except Halt:
        _raise_ours(attempt)
        raise
    except (BaseExceptionGroup, asyncio.CancelledError) as error:
        # A task group wraps a suspension. Otherwise it is a failure, and no dying worker.
        _raise_ours(attempt)
        raise RuntimeError(f"the task ended with {error!r}") from error
    _raise_ours(attempt)
    return value


def _raise_ours(attempt: Attempt) -> None:
    """What a step has raised to end the attempt stands, whatever the body has made of it."""
    if attempt.fatal:
        raise attempt.fatal from attempt.fatal.__cause__
    attempt.scope.raise_halt()


def outcome_of(attempt: Attempt, error: BaseException) -> Outcome:
    if isinstance(error, AttemptTimeoutError) and attempt.is_late:
        return TimedOut(Failure.of(error))
    error = _effective_error(attempt, error)
    if attempt.retry is not None and error is not attempt.fatal:
        return _retry(attempt, getattr(error, "exc", None) or error)
    if isinstance(error, Ignore):
        return _ignored(attempt)
    if isinstance(error, Reject) and error.requeue:
        return Requeued(Failure.of(error))
    recoverable = not (_is_final(attempt, error) or isinstance(error, Reject))
    return Raised(
        Failure.of(error), recoverable, input_refused=isinstance(error, IncompatibleInputError)
    )


def _ignored(attempt: Attempt) -> Outcome:
    """If the task has first stored how it ends, that stands."""
    use, (state, value) = attempt.celery, attempt.celery.own_state
    if use.replacement:
        return _succeeded(attempt, "null")
    if state in (states.SUCCESS, states.FAILURE):
        use.backend = Backend.FINAL
    if state == states.FAILURE:
        error = value if isinstance(value, BaseException) else _declared_error(value)
        failure, exception = Failure.of(error), encode_exception(error)
        return Raised(failure, recoverable=False, exception=exception, has_called_errbacks=True)
    if state != states.SUCCESS:
        return Ignored()
    # In a canvas, Celery sends nothing after `Ignore`.
    use.halts = use.halts or attempt.node.role is not None
    try:
        return _succeeded(attempt, _result_of(attempt, value))
    except (InvalidInputError, NonRecoverableError) as error:
        return Raised(Failure.of(error), recoverable=False)


def _declared_error(meta: Any) -> Exception:
    """Backends want a failure's ``meta`` to have an ``exc_type`` and an ``exc_message``."""
    if not (isinstance(meta, dict) and "exc_type" in meta):
        return NonRecoverableError(f"the task has stored FAILURE for itself, with {meta!r}")
    message = meta.get("exc_message", "")
    kind = type(str(meta["exc_type"]), (Exception,), {"__module__": meta.get("exc_module")})
    error: Exception = kind(*message) if isinstance(message, list | tuple) else kind(message)
    return error


def _is_final(attempt: Attempt, error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(_is_final(attempt, member) for member in error.exceptions)
    is_ours = error is not None and (error is attempt.fatal or attempt.is_unstorable_result(error))
    return is_ours or isinstance(error, NonRecoverableError)


def _effective_error(attempt: Attempt, error: BaseException) -> BaseException:
    if isinstance(error, Retry) and _is_final(attempt, error.exc):
        attempt.retry = None
        cause: BaseException = error.exc
        return cause
    if isinstance(error, Retry) and attempt.retry is None:
        return NonRecoverableError(_BARE_RETRY).with_traceback(error.__traceback__)
    return error


def _success(attempt: Attempt, value: object) -> Outcome:
    if attempt.retry is not None:
        return _retry(attempt, None)
    if attempt.celery.replacement:
        # The body has caught the `Ignore` of `replace()`. The replacement has its id by now.
        raise Ignore
    result = _result_of(attempt, value)
    if attempt.node.role or attempt.celery.callbacks or attempt.celery.own_steps:
        canvas.send_links(attempt, value)
    return _succeeded(attempt, result)


def _succeeded(attempt: Attempt, result: str) -> Outcome:
    if attempt.spawned and attempt.node.children:
        _refuse_clash(attempt)
    use = attempt.celery
    outcome = Succeeded(
        result,
        canvas.spawned(attempt),
        bool(attempt.clean_ups),
        halts=use.halts,
        replacement=use.replacement,
        inserts=use.inserts,
    )
    return canvas.complete(attempt, outcome)


def _result_of(attempt: Attempt, value: object) -> str:
    if attempt.node.role:
        return canvas.encode_result(attempt, value)
    try:
        return _encode_result(attempt, value)
    except InvalidInputError:
        # A workflow's result always counts, though its task inherits `task_ignore_result`.
        if not attempt.task.ignore_result or attempt.registry.workflow(attempt.task.name):
            raise
        return "null"


def _encode_result(attempt: Attempt, value: object) -> str:
    what = f"the result of {attempt.task.name!r}"
    if value is attempt.dumped and value is not attempt.undumped:
        # Some models hold what only their own serializers can write.
        with suppress(UnstorableValueError):
            return attempt.encode_result(attempt.undumped, what)
    return attempt.encode_result(value, what)


def _refuse_clash(attempt: Attempt) -> None:
    def taken(draft: Draft, node: NodeRecord) -> list[str]:
        ids = [node.child_id(key) for key in attempt.spawned]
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
    try:
        changed = canvas.changed_options(attempt, options)
        payload, is_whole = (canvas.retry_of if attempt.node.role else _retry_of)(
            attempt, signature
        )
    except Exception as error:
        return Raised(Failure.of(error), recoverable=False)
    queue = getattr(options.get("queue"), "name", options.get("queue"))
    failure = Failure.of(cause) if cause else Failure("the task asked for a retry")
    return canvas.complete(attempt, Retried(failure, due, payload, queue, changed, is_whole))


def _retry_of(attempt: Attempt, signature: Any) -> tuple[str, bool]:
    known = attempt.registry.signature(attempt.task.name)
    names = known.positional if known else ["input"]
    arguments: Args[...] = Args(*signature.args, **signature.kwargs)
    limit = attempt.registry.settings.max_value_size
    return encode_payload(arguments, names, limit, "the payload of the retry"), True


def _clean_up(attempt: Attempt, body: Callable[[], Any]) -> NoReturn:
    """Replays the stored steps to find their clean-ups, and runs those."""
    cause, input_refused = "the replay did not come to its on_abort", False
    try:
        with suppress(Halt):
            _run(attempt, body)
    except Exception as error:
        cause += f", because of {Failure.of(error).summary}"
        input_refused = isinstance(error, IncompatibleInputError)
    attempt.scope.halt = attempt.fatal = None
    missing = Replay.of(attempt).missing_clean_ups()
    errors = [f"clean-up {name!r} did not run: {cause}" for name in missing]
    errors += filter(None, (clean_up() for clean_up in reversed(attempt.clean_ups.values())))
    if not errors:
        raise Halt(Stopped("the clean-ups have run"))
    text = clip("\n\n".join(errors), MAX_TRACEBACK)
    logger.warning("Run %s: %s", attempt.node.run.id, text)
    raise Halt(Raised(Failure(text), input_refused=input_refused))
