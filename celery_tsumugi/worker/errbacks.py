"""The task ``tsumugi.errbacks``, which calls the errbacks of a task whose own process could not.

That is a task that was lost, killed or rejected, and a chord's body whose header has failed. This
task runs as a detached child of that node, and has Celery call or send each errback as it would.
"""

from functools import partial
from typing import Any

from celery import Task

from celery_tsumugi import compat
from celery_tsumugi.body import canvas
from celery_tsumugi.body.attempt import current_attempt
from celery_tsumugi.broker import backend_states
from celery_tsumugi.definition.canvas import serializing
from celery_tsumugi.engine.canvas import endings
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.errors import NotInRunError
from celery_tsumugi.model.canvas import ERRBACKS, FinalState
from celery_tsumugi.model.node_fields import Blame
from celery_tsumugi.model.records import NodeRecord


class Errbacks(Task):  # type: ignore[misc]
    name = ERRBACKS
    ignore_result = True
    typing = False
    rate_limit = 0

    def run(self, blame: list[Any], of_header: bool) -> None:
        if (attempt := current_attempt.get()) is None:
            raise NotInRunError(f"{ERRBACKS} runs only as a node")
        if (final := attempt.commit(partial(_failure, Blame.parse(blame)))) is None:
            return
        registry, backend = attempt.registry, attempt.registry.app.backend
        stored = serializing.Payload.parse(final.payload).callbacks
        callbacks = serializing.loads(registry.app, stored)
        request = backend_states.request_of(registry, final)
        _, encoded, traceback = backend_states.ending_of(registry, final)
        if of_header:
            request.id, request.errbacks = callbacks["header_error"]
            request.root_id = traceback = None
        else:
            request.errbacks = callbacks["link_error"]
        error = backend.exception_to_python(encoded)
        call = partial(compat.call_errbacks, backend, request, error, traceback)
        canvas.record_links(attempt, call)


def _failure(blame: Blame, draft: Draft, node: NodeRecord) -> FinalState:
    return endings.final_state(draft, draft.records.node(node.run, node.parent_id or ""), blame)
