"""Stands between a node's task and Celery's result backend.

A canvas's tasks show there as they do in Celery, so the tracer stores their states and calls their
errbacks, before the hooks that may read them. We only hold back what would be untrue: anything from
an attempt that was given up, and a failure that the run will retry. A flow's task shows there once
it stores a state for itself, which also becomes its node's progress.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery import states
from kombu.exceptions import EncodeError

from celery_tsumugi import compat
from celery_tsumugi.body import canvas
from celery_tsumugi.body.attempt import Attempt, current_attempt
from celery_tsumugi.codec.values import encode
from celery_tsumugi.definition.canvas.serializing import encode_exception
from celery_tsumugi.engine.canvas import endings
from celery_tsumugi.engine.nodes import assignments, attempts, journal
from celery_tsumugi.errors import InvalidInputError, StoreRefusedError
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.outcomes import Backend, Outcome, Raised, Succeeded, TimedOut

logger = logging.getLogger("celery_tsumugi")

# After this many seconds of work, one more round trip to the store costs little.
_SHORT = 0.25


def install() -> None:
    compat.wrap_backends(current_attempt.get, _store, _call_errbacks)


def is_retried(attempt: Attempt, outcome: Outcome | None) -> bool:
    """Tells whether the node's options give it another attempt after this failure."""
    options = attempt.session.view(partial(assignments.options_of, node=attempt.node))
    return attempts.has_attempts_left(attempt.node, options, outcome or Raised(Failure("")))


def complete(attempt: Attempt, outcome: Outcome, error: BaseException | None) -> Outcome:
    """Adds to an outcome what the backend shows, once the tracer has returned."""
    use, backend = attempt.celery, attempt.celery.backend
    if not attempt.node.role and backend is Backend.UNTOUCHED and not attempt.node.has_state:
        return outcome
    if isinstance(outcome, Succeeded) and backend is Backend.UNTOUCHED and attempt.node.role:
        # The tracer stores no result that is ignored, and none at all without a worker.
        backend = backend if attempt.is_ignored else Backend.BEHIND
    if isinstance(outcome, Raised | TimedOut) and error and not outcome.exception:
        outcome.exception = encode_exception(error)
    outcome.backend = backend
    outcome.has_called_errbacks |= use.has_called_errbacks
    return outcome


def _store(
    attempt: Attempt,
    original: Callable[..., Any],
    backend: Any,
    task_id: str,
    result: Any,
    state: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if task_id != attempt.task_id:
        return original(backend, task_id, result, state, *args, **kwargs)
    use = attempt.celery
    is_tracers = not attempt.entered and state in (states.STARTED, states.FAILURE)
    is_own = attempt.outcome is None and not is_tracers
    if is_own:
        _note_own_state(attempt, state, result)
    if _is_given_up(attempt):
        return result
    if not is_own and state == states.FAILURE and is_retried(attempt, attempt.outcome):
        state = states.RETRY
    if use.backend is Backend.UNTOUCHED:
        use.backend = Backend.BEHIND
    try:
        stored = original(backend, task_id, result, state, *args, **kwargs)
    except EncodeError as error:
        if attempt.node.role and isinstance(attempt.outcome, Succeeded):
            # The tracer goes on to store this error, and to call the errbacks.
            attempt.outcome = Raised(Failure.of(error), recoverable=False)
            hand_back_errbacks(attempt)
        raise
    except Exception as error:
        if is_own:
            raise
        logger.warning("The state of %s is stored later: %s", task_id, Failure.of(error).summary)
        return result
    if not is_own and state in states.READY_STATES:
        use.backend = Backend.FINAL
    return stored


def _note_own_state(attempt: Attempt, state: str, value: object) -> None:
    if attempt.celery.backend is Backend.UNTOUCHED and not attempt.node.role:
        # The state must end even if this process does not live to report it, so this one waits
        # out an outage.
        with suppress(StoreRefusedError):
            attempt.commit(lambda _, node: endings.note(node, Backend.BEHIND))
    attempt.celery.own_state = state, value
    if state not in states.READY_STATES:
        # Celery takes any value here, so one that we cannot show is no error.
        with suppress(InvalidInputError):
            shown = state if value is None else value
            progress = encode(shown, journal.MAX_PROGRESS, "the progress")
            # It is no heartbeat: a task that reports in a loop must still time out.
            attempt.try_commit(
                lambda draft, node: attempts.heartbeat(draft, node, progress, node.due)
            )


def _is_given_up(attempt: Attempt) -> bool:
    """A short task does not ask. If a cancel has overtaken it, its report mends the state."""
    if attempt.is_stale(min(_SHORT, attempt.session.scheduler.settings.lease / 2)):
        attempt.try_commit(lambda draft, node: None)
    return attempt.lost


def hand_back_errbacks(attempt: Attempt) -> None:
    """After the node's last attempt, has the tracer call the errbacks, with the real exception."""
    if attempt.node.role and not is_retried(attempt, attempt.outcome):
        attempt.task.request.errbacks = attempt.celery.errbacks
        attempt.celery.has_called_errbacks = True


def _call_errbacks(
    attempt: Attempt, original: Callable[..., Any], backend: Any, request: Any, *rest: Any
) -> None:
    call = partial(original, backend, request, *rest)
    if request is not attempt.task.request:
        call()
    elif not _is_given_up(attempt):
        try:
            canvas.record_links(attempt, call)
        except Exception:
            # Before 5.7, Celery would store this error in place of the task's.
            logger.exception("An errback of %s raised.", attempt.task.name)
        request.errbacks = None
