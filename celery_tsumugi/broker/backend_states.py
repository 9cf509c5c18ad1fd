"""Stores in Celery's result backend the states that no tracer has, as Celery would have.

`engine.canvas.endings` says which. A write that fails is left out of the answer, and its node's
timer asks for it again.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from celery import states
from celery.app.task import Context
from celery.exceptions import BackendStoreError, ChordError, TaskRevokedError, WorkerLostError
from kombu.exceptions import EncodeError, KombuError
from kombu.utils import json
from pydantic_core import to_jsonable_python

from celery_tsumugi import errors
from celery_tsumugi.definition.canvas.serializing import encode_exception
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.model.canvas import (
    BackendWrite,
    Cause,
    FinalState,
    StaleStates,
    is_canvas_payload,
)
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.messages import EXPIRED, REVOKED, TERMINATED
from celery_tsumugi.model.node_fields import Blame, Fault

logger = logging.getLogger("celery_tsumugi")

_CELERYS_REASONS = {EXPIRED: "expired", REVOKED: "revoked", TERMINATED: "terminated"}


def write(registry: Registry, writes: Sequence[BackendWrite]) -> list[Ref]:
    done = []
    for each in writes:
        try:
            if isinstance(each, StaleStates):
                _forget(registry, each)
            else:
                _store(registry, each)
        except Exception as error:
            problem = Failure.of(error).summary
            logger.warning("Celery's result backend has refused %s: %s", each.ref.name, problem)
            # The others would wait as long for the same answer.
            break
        done.append(each.ref)
    return done


def _forget(registry: Registry, stale: StaleStates) -> None:
    backend = registry.app.backend
    # Some backends, such as rpc, keep nothing that could be forgotten.
    with suppress(NotImplementedError):
        for task_id in stale.task_ids:
            state = backend.get_task_meta(task_id, cache=False)["status"]
            if stale.even_successes or state in states.PROPAGATE_STATES:
                backend.forget(task_id)


def _store(registry: Registry, final: FinalState) -> None:
    task = registry.task(final.task)
    backend = task.backend if task else registry.app.backend
    state, value, traceback = ending_of(registry, final)
    conf = registry.app.conf
    is_ignored = final.celery_options.get(
        "ignore_result", task.ignore_result if task else conf.task_ignore_result
    )
    keeps_errors = task and task.store_errors_even_if_ignored
    is_wanted = not is_ignored or (keeps_errors and state != states.SUCCESS)
    if is_canvas_payload(final.payload) and not is_wanted:
        return
    request = request_of(registry, final)
    may_oust = final.ousts_success and backend.persistent
    if may_oust and backend.get_task_meta(final.task_id, cache=False)["status"] == states.SUCCESS:
        backend.forget(final.task_id)
    try:
        backend.store_result(final.task_id, value, state, traceback=traceback, request=request)
    except (EncodeError, BackendStoreError):
        # A node's value, and the arguments that `result_extended` shows, may have more types than
        # the result serializer takes.
        parts = value, request.args, request.kwargs
        value, request.args, request.kwargs = to_jsonable_python(parts, fallback=repr)
        backend.store_result(final.task_id, value, state, traceback=traceback, request=request)


def ending_of(registry: Registry, final: FinalState) -> tuple[str, Any, str | None]:
    """Gives the state, the value or the encoded exception, and the traceback."""
    if not (final.cause and final.blame):
        return states.SUCCESS, registry.plain(final.value), None
    blame = final.blame
    encoded = json.loads(final.cause.exception or exception_for(final.cause, blame))
    for member in blame.members:
        error = registry.app.backend.exception_to_python(encoded)
        encoded = json.loads(encode_exception(ChordError(f"Dependency {member} raised {error!r}")))
    is_revoked = blame.fault is Fault.REVOKED and not blame.members
    traceback = final.cause.failure.traceback or None
    return states.REVOKED if is_revoked else states.FAILURE, encoded, traceback


def exception_for(cause: Cause, blame: Blame) -> str:
    """For a failure that no task has raised."""
    message = cause.failure.message
    if blame.fault is Fault.LOST:
        return encode_exception(WorkerLostError(message))
    if blame.fault is Fault.REVOKED:
        return encode_exception(TaskRevokedError(_CELERYS_REASONS.get(message, message)))
    if cause.failure.type == EncodeError.__name__:
        return encode_exception(EncodeError(message))
    if cause.failure.type == errors.AttemptTimeoutError.__name__:
        return encode_exception(errors.AttemptTimeoutError(message))
    return encode_exception(errors.TsumugiError(cause.failure.summary))


def request_of(registry: Registry, final: FinalState) -> Context:
    """Makes the request that backends take their extended fields from, and errbacks are given."""
    args: Any = ()
    kwargs: Any = {}
    with suppress(KombuError, errors.InvalidInputError):
        args, kwargs = registry.arguments(final.task, final.payload)
    fields = request_fields(final.celery_options) | {"id": final.task_id, "task": final.task}
    fields |= {"args": args, "kwargs": kwargs, "retries": final.retries, "hostname": final.worker}
    return Context(fields, delivery_info={"routing_key": final.queue})


def request_fields(celery_options: Mapping[str, Any]) -> dict[str, Any]:
    """Gives what a message with these options would put in its request."""
    options = json.loads(json.dumps(celery_options))
    names = "root_id", "parent_id", "group_index", "shadow", "argsrepr", "kwargsrepr"
    stamped = options.get("stamped_headers")
    return {
        **{name: options.get(name) for name in names},
        "group": options.get("group_id"),
        "reply_to": options.get("reply_to"),
        "replaced_task_nesting": options.get("replaced_task_nesting", 0),
        "stamped_headers": stamped,
        "stamps": {name: options.get(name) for name in stamped or ()},
        **(options.get("headers") or {}),
    }
