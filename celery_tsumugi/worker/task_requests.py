"""Makes the request that a node's task sees as ``self.request``.

It is the message's, with what only the store knows. A node that the message merely carries gets
the request that a message of its own would have had.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from celery_tsumugi.body.attempt import Attempt
from celery_tsumugi.broker import context_headers
from celery_tsumugi.broker.backend_states import request_fields
from celery_tsumugi.engine.cluster import messages
from celery_tsumugi.model.celery_options import CELERY_HEADERS
from celery_tsumugi.model.messages import Entry
from celery_tsumugi.model.records import NodeRecord


class TaskRequests:
    def __init__(self, request: Mapping[str, Any], entry: Entry, is_from_broker: bool) -> None:
        self._request, self._entry, self._is_from_broker = request, entry, is_from_broker
        # The `celery_options` that the message was sent with.
        self._options: Mapping[str, Any] | None = None

    def make(self, attempt: Attempt, args: Any, kwargs: Any) -> dict[str, Any]:
        node = attempt.node
        options = messages.celery_options(attempt.session.world.definitions, node)
        if self._options is None:
            self._options = options
        request = dict(self._request)
        if (node.run.id, node.id) != self._entry[:2]:
            self._adapt(request, node, options)
            request["correlation_id"] = attempt.task_id
        elif options and not self._is_from_broker:
            request |= request_fields(options)
        request.update(id=attempt.task_id, retries=node.retries, args=args, kwargs=kwargs)
        if node.is_redelivered:
            request["delivery_info"] = {**request["delivery_info"], "redelivered": True}
        if node.role:
            # The message says that it is ignored, so that only this process stores a state.
            attempt.is_ignored = options.get("ignore_result", attempt.task.ignore_result)
            request.update(ignore_result=attempt.is_ignored, eta=_eta(node))
            if node.retries and not request.get("parent_id"):
                # Celery's retry is a call from inside the task.
                request["parent_id"] = attempt.task_id
        return request

    def _adapt(self, request: dict[str, Any], node: NodeRecord, options: Mapping[str, Any]) -> None:
        first = self._entry
        foreign = set((self._options or {}).get("headers") or ())
        if node.run.id != first.run_id:
            # Whatever is not Celery's may come from the other run's caller.
            foreign |= (request.keys() - CELERY_HEADERS) | {"headers"}
        if foreign:
            for name in foreign:
                request.pop(name, None)
            ordinary, context = context_headers.split(node.run.headers)
            request |= {k: v for k, v in (ordinary | context).items() if k not in request}
        request |= {"task": node.task, "shadow": None, "argsrepr": None, "kwargsrepr": None}
        if options or self._options:
            request |= request_fields(options)
        own_queue = NodeRecord.unpack(first.node_record).queue
        if (node.task, node.queue) != (self._request["task"], own_queue):
            request["delivery_info"] = {"exchange": "", "routing_key": node.queue}


def _eta(node: NodeRecord) -> str | None:
    """The store has kept the delay, so the message has none."""
    options = node.options or {}
    eta = node.claimed_at if node.retries else options.get("not_before")
    if not node.retries and options.get("delay"):
        eta = (node.created_at or 0) + options["delay"]
    return datetime.fromtimestamp(eta, UTC).isoformat() if eta else None
