"""Runs the body of a claimed node through Celery's tracer, for the executor."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from celery import Task, states

from celery_tsumugi import compat
from celery_tsumugi.body import execution
from celery_tsumugi.body.attempt import Attempt, current_attempt, current_scope
from celery_tsumugi.body.context import NodeContext, current_context
from celery_tsumugi.body.execution import NotNeeded
from celery_tsumugi.broker import message_format
from celery_tsumugi.engine.canvas import values
from celery_tsumugi.engine.nodes import attempts
from celery_tsumugi.errors import InvalidInputError
from celery_tsumugi.model import keys
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.messages import Kept
from celery_tsumugi.model.outcomes import Outcome, Raised, Stopped
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.scheduler.retries import endless_retries
from celery_tsumugi.scheduler.session import Rule, Session
from celery_tsumugi.worker import task_requests

logger = logging.getLogger("celery_tsumugi")

TracerOf = Callable[[Task], compat.Tracer]


class Traced(NamedTuple):
    outcome: Outcome
    # What the tracer has returned.
    result: Any
    # What the task's request was made of.
    request: Mapping[str, Any]


def trace(tracer_of: TracerOf, attempt: Attempt, message: Kept) -> Traced:
    """It sets context variables, so it needs a context of its own."""
    task = attempt.task
    try:
        args, kwargs = attempt.registry.arguments(task.name, attempt.payload)
    except Exception as error:
        refusal = Raised(Failure.of(error), recoverable=False, input_refused=True)
        return Traced(refusal, compat.trace_result(error, states.FAILURE), message.request)
    if _hand_over(attempt, Args(*args, **kwargs)):
        stopped = Stopped("it was left to another worker")
        return Traced(stopped, compat.trace_result(NotNeeded(), states.IGNORED), message.request)
    args, kwargs = message_format.with_additions(message.kwargs, args, kwargs)
    current_attempt.set(attempt)
    current_context.set(NodeContext(attempt))
    current_scope.set(None)
    request = task_requests.make(attempt, message.request, args, kwargs)
    try:
        result = tracer_of(task)(attempt.task_id, args, kwargs, request)
    except Exception as error:
        logger.exception("A hook of task %s raised.", task.name)
        result = compat.trace_result(error, states.FAILURE)
    return Traced(execution.conclude(attempt, compat.error_in(result)), result, request)


def _hand_over(attempt: Attempt, arguments: Args[...]) -> bool:
    """Leaves the node to another worker if its arguments suit another version of the task."""
    if (signature := attempt.registry.signature(attempt.task.name)) is None:
        return False
    try:
        signature.check(arguments)
    except InvalidInputError:
        is_expected = signature.is_for_more_parameters(attempt.payload)
        return bool(attempt.commit(partial(attempts.hand_over, is_expected=is_expected)))
    return False


def payload_of(session: Session, node: NodeRecord) -> str:
    """The claim has brought it along, except for a long list that a canvas's task takes."""
    if not node.role:
        return str(session.peek(keys.payload(node.run.id, node.id)))
    payload = session.view(partial(values.payload_of, node=node))
    return values.whole(partial(_read, session), node.run.id, payload, session.view)


def _read(session: Session, rule: Rule[Any]) -> Any:
    """A session keeps all that it has read, so each page gets its own."""
    return Session(session.scheduler, endless_retries).commit(rule)
