"""A worker's part in honouring an ``apply_async`` override, around the delivery of a message."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery import Task, states
from celery.exceptions import Ignore

from celery_tsumugi import compat
from celery_tsumugi.body.attempt import current_attempt
from celery_tsumugi.broker import locks, message_format, overrides
from celery_tsumugi.broker.calls import is_overridden
from celery_tsumugi.compat import Tracer
from celery_tsumugi.engine.cluster import approvals, delivery
from celery_tsumugi.engine.cluster.approvals import Approval
from celery_tsumugi.model import keys
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.scheduler.retries import endless_retries
from celery_tsumugi.scheduler.session import Session
from celery_tsumugi.worker.executor import Delivery
from celery_tsumugi.worker.scratchpads import Scratchpad

# After these, Celery calls none of `on_success`, `on_failure` and `after_return`.
_UNFINISHED = states.RETRY, states.IGNORED, states.REJECTED


def deliver(
    runtime: Runtime,
    tracer_of: Callable[[Task], Tracer],
    task: Task,
    task_id: str,
    kwargs: dict[str, Any],
    request: dict[str, Any],
    scratchpad: Scratchpad | None,
) -> Any:
    if not message_format.is_node(kwargs):
        return _refuse_stray(runtime, task, request)
    own = runtime.registry.task(task.name)
    if own is None or not is_overridden(own):
        return Delivery(runtime, tracer_of, task, task_id, kwargs, request, scratchpad).run()
    entries = message_format.entries(kwargs)
    if message_format.is_unasked(kwargs):
        # Its sender lacks the task, so the override gets its say only now.
        session = Session(runtime.scheduler, endless_retries)
        session.commit(partial(delivery.send_again, entries=entries))
        return compat.trace_result(Ignore(), states.IGNORED)

    def permitted(task: Task) -> Tracer:
        return partial(_trace, tracer_of(task))

    result = Delivery(runtime, permitted, task, task_id, kwargs, request, scratchpad).run()
    if compat.state_in(result) in _UNFINISHED:
        # Whoever has cancelled the node may lack the task.
        run_id, node_id, *_ = entries[0]
        overrides.release_abandoned(runtime.registry, runtime.read, own, run_id, node_id)
    return result


def _refuse_stray(runtime: Runtime, task: Task, request: dict[str, Any]) -> Any:
    """An outbox table, for one, hands the call to another process, which knows of no run."""
    failure = overrides.refusal(task.name, "leaves the sending to another process")
    entries = filter(None, [message_format.stray_entry(task.name, request)])
    rule = partial(delivery.refused, entries=list(entries), state=NodeState.FAILED, failure=failure)
    Session(runtime.scheduler, endless_retries).commit(rule)
    return compat.trace_result(Ignore(), states.IGNORED)


def _trace(tracer: Tracer, task_id: str, args: Any, kwargs: Any, request: Any) -> Any:
    attempt = current_attempt.get()
    assert attempt is not None
    run_id, node_id, task = attempt.node.run.id, attempt.node.id, attempt.task
    payload = attempt.session.view(lambda draft: draft.data.peek(keys.payload(run_id, node_id)))
    given = overrides.arguments_of(attempt.registry, task.name, payload)
    fallback = Approval(task_id, overrides.fingerprint(given), retries=attempt.node.retries)
    fallback.call = overrides.bare_call(given, (args, kwargs))
    with suppress(Exception):
        fallback.lock = locks.holder(task, (args, kwargs))
    # A session of its own, since the attempt's holds what the claim has fetched.
    commit = Session(attempt.session.scheduler, endless_retries).commit
    commit(partial(approvals.begin, claimed=attempt.node, fallback=fallback))
    result = tracer(task_id, args, kwargs, request)
    hooks_ran = compat.state_in(result) not in _UNFINISHED
    commit(lambda draft: approvals.end(draft, run_id, node_id, attempt.token, hooks_ran=hooks_ran))
    return result
