"""Reads from a message where it goes, so that the keeper looks for it in the right place."""

from datetime import datetime
from time import time
from typing import Any

from celery import Celery
from kombu import Queue
from kombu.common import Broadcast

from celery_tsumugi import compat
from celery_tsumugi.model.messages import Destination, Sent


def of(app: Celery, queue: str, options: dict[str, Any]) -> Sent:
    """``options`` are those of kombu's ``publish``, and ``queue`` is the node's."""
    exchange, key = address(options)
    priority = int(options.get("priority") or 0)
    if not exchange:
        destination = Destination(key, priority)
    elif bound := [each.name for each in _bound(app, options)]:
        destination = Destination(queue if queue in bound else bound[0], priority)
    else:
        destination = Destination("", priority, exchange, key)
    eta = options["headers"].get("eta")
    due_in = max(datetime.fromisoformat(eta).timestamp() - time(), 0) if eta else 0
    return Sent(destination, due_in, options.get("expiration"))


def to_declare(app: Celery, options: dict[str, Any]) -> list[Queue]:
    """Celery declares no queue for a route to an exchange, and an unbound message is lost."""
    declared = list(options.get("declare") or ())
    bound = _bound(app, options) if options["exchange"] else ()
    return declared + [queue for queue in bound if queue not in declared]


def options_for(destination: Destination) -> dict[str, Any]:
    """Gives the options that send a task to a destination, whatever the routers say."""
    return {
        "exchange": destination.exchange,
        "routing_key": destination.queue or destination.routing_key,
        "exchange_type": "direct" if destination.queue else "topic",
        "priority": destination.priority,
        **({"queue": destination.queue} if destination.queue else {"declare": []}),
    }


def address(options: dict[str, Any]) -> tuple[str, str]:
    return getattr(options["exchange"], "name", options["exchange"]), options["routing_key"] or ""


def _bound(app: Celery, options: dict[str, Any]) -> list[Queue]:
    exchange, key = address(options)
    for queues in options.get("declare") or (), list(app.amqp.queues.values()):
        # A broadcast queue has another name in each process.
        named = (q for q in queues if isinstance(q, Queue) and not isinstance(q, Broadcast))
        if bound := [queue for queue in named if _is_bound(queue, exchange, key)]:
            return bound
    return []


def _is_bound(queue: Queue, exchange: str, key: str) -> bool:
    for binding in queue.bindings or [queue]:
        if binding.exchange is not None and binding.exchange.name == exchange:
            kind = binding.exchange.type
            if kind == "fanout" or compat.binding_matches(kind, binding.routing_key or "", key):
                return True
    return False
