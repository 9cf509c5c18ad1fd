"""Makes the request that a node's task sees: its message's, with what only the store knows."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from celery.app.task import Context

from celery_tsumugi.body.attempt import Attempt
from celery_tsumugi.engine.cluster import messages
from celery_tsumugi.model.records import NodeRecord


def make(attempt: Attempt, sent: Mapping[str, Any], args: Any, kwargs: Any) -> dict[str, Any]:
    node = attempt.node
    request = dict(sent)
    request.update(id=attempt.task_id, retries=node.retries, args=args, kwargs=kwargs)
    if node.is_redelivered:
        request["delivery_info"] = {**request["delivery_info"], "redelivered": True}
    if node.role:
        options = messages.celery_options(attempt.session.world.definitions, node)
        # The message says that it is ignored, so that only this process stores a state.
        attempt.is_ignored = options.get("ignore_result", attempt.task.ignore_result)
        request.update(ignore_result=attempt.is_ignored, eta=_eta(node))
        if node.retries and not request.get("parent_id"):
            # Celery's retry is a call from inside the task.
            request["parent_id"] = attempt.task_id
    if request.get("headers") is None and (names := _custom_headers(tuple(request))):
        request["headers"] = {name: request[name] for name in names}
    return request


@lru_cache(maxsize=64)
def _custom_headers(names: tuple[str, ...]) -> tuple[str, ...]:
    """Celery would sort these out anew for each request, which is a fifth of its tracer's time."""
    return tuple(Context(dict.fromkeys(names)).headers or ())


def _eta(node: NodeRecord) -> str | None:
    """The store has kept the delay, so the message has none."""
    options = node.options or {}
    eta = node.claimed_at if node.retries else options.get("not_before")
    if not node.retries and options.get("delay"):
        eta = (node.created_at or 0) + options["delay"]
    return datetime.fromtimestamp(eta, UTC).isoformat() if eta else None
