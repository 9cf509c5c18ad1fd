"""Takes a node's message from Celery's tracer, and hands it to the executor.

For most tasks that is all. A task that overrides ``apply_async`` may hold a lock, so for it we also
record when its body starts, and whether the hooks that release the lock have run.
"""

from functools import partial
from typing import Any

from celery import Task, states

from celery_tsumugi import compat
from celery_tsumugi.body.attempt import current_attempt
from celery_tsumugi.body.execution import NotNeeded
from celery_tsumugi.broker import calls, message_format, overrides
from celery_tsumugi.broker.interception import is_overridden
from celery_tsumugi.engine.cluster import approvals, delivery
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.scheduler.retries import endless_retries
from celery_tsumugi.scheduler.session import Session
from celery_tsumugi.worker import scratchpads
from celery_tsumugi.worker.executor import Delivery
from celery_tsumugi.worker.pool import WORKER_INFO, WorkerInfo
from celery_tsumugi.worker.scratchpads import SCRATCHPAD

# After these, Celery calls none of `on_success`, `on_failure` and `after_return`.
_UNFINISHED = states.RETRY, states.IGNORED, states.REJECTED


def deliver(
    runtime: Runtime, task: Task, task_id: str, kwargs: dict[str, Any], request: dict[str, Any]
) -> Any:
    if not message_format.is_node(kwargs):
        return _refuse_stray(runtime, task, request)
    boot = WorkerInfo(*request[WORKER_INFO]).boot
    scratchpad = request.pop(SCRATCHPAD, None) or scratchpads.of_this_process(boot)
    own = runtime.registry.task(task.name)
    if own is None or not is_overridden(own):
        return Delivery(runtime, compat.tracer_of, task, task_id, kwargs, request, scratchpad).run()
    entries = message_format.entries(kwargs)
    if message_format.is_unasked(kwargs):
        # Its sender lacks the task, so the override has not been asked yet.
        session = Session(runtime.scheduler, endless_retries)
        session.commit(partial(delivery.send_again, entries=entries))
        return compat.trace_result(NotNeeded(), states.IGNORED)

    result = Delivery(runtime, _recording_tracer, task, task_id, kwargs, request, scratchpad).run()
    if compat.state_in(result) in _UNFINISHED:
        # Whoever has cancelled the node may lack the task.
        run_id, node_id, *_ = entries[0]
        overrides.release_abandoned(runtime.registry, runtime.read, own, run_id, node_id)
    return result


def _refuse_stray(runtime: Runtime, task: Task, request: dict[str, Any]) -> Any:
    """Fails a node whose override has had another process send it, as an outbox table does."""
    failure = calls.refusal(task.name, "leaves the sending to another process")
    entries = filter(None, [message_format.stray_entry(task.name, request)])
    rule = partial(delivery.refused, entries=list(entries), state=NodeState.FAILED, failure=failure)
    Session(runtime.scheduler, endless_retries).commit(rule)
    return compat.trace_result(NotNeeded(), states.IGNORED)


def _recording_tracer(task: Task) -> compat.Tracer:
    return partial(_trace, task)


def _trace(task: Task, task_id: str, args: Any, kwargs: Any, request: Any) -> Any:
    attempt = current_attempt.get()
    assert attempt is not None
    node = attempt.node
    run_id, node_id = node.run.id, node.id
    given = calls.arguments_of(attempt.registry, task.name, attempt.payload)
    fallback = overrides.implied_approval(task, task_id, given, (args, kwargs), node.retries)
    # A session of its own, since the attempt's holds what the claim has fetched.
    commit = Session(attempt.session.scheduler, endless_retries).commit
    commit(partial(approvals.begin, claimed=node, fallback=fallback))
    result = compat.tracer_of(task)(task_id, args, kwargs, request)
    hooks_ran = compat.state_in(result) not in _UNFINISHED
    commit(lambda draft: approvals.end(draft, run_id, node_id, attempt.token, hooks_ran=hooks_ran))
    return result
