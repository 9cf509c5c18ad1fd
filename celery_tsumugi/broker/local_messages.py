"""Gives a message that stays in its process the form in which a pool process would have got it.

It follows what a broker and Celery's ``Request`` do, so that a task cannot tell the difference.
"""

from typing import Any

from celery import Celery
from kombu.utils import json

from celery_tsumugi.broker import context_headers, destinations, message_format
from celery_tsumugi.broker.backend_states import request_fields
from celery_tsumugi.broker.connections import Publication
from celery_tsumugi.model.celery_options import CELERY_HEADERS
from celery_tsumugi.model.messages import Kept, Message

# The arguments of kombu's ``publish`` that are no properties of the message.
_NOT_PROPERTIES = frozenset(
    """compression confirm_timeout declare exchange headers immediate mandatory retry retry_policy
    routing_key serializer timeout""".split()  # noqa: SIM905
)


def received(app: Celery, message: Message, made: Publication) -> Kept:
    (_, kwargs, embed), options = made
    request = dict(options["headers"])
    added = {name: request[name] for name in request.keys() - CELERY_HEADERS}
    if not all(type(value) is str for value in added.values()):
        # On the way they would have become copies, of JSON's types.
        request |= json.loads(json.dumps(added))
    properties = {k: v for k, v in options.items() if v is not None and k not in _NOT_PROPERTIES}
    properties.setdefault("priority", 0)
    exchange, routing_key = destinations.address(options)
    request.update(
        embed,
        properties=properties,
        reply_to=properties.get("reply_to"),
        correlation_id=properties.get("correlation_id"),
        delivery_info={
            "exchange": exchange,
            "routing_key": routing_key,
            "priority": properties["priority"],
            "redelivered": False,
        },
        is_eager=False,
    )
    return Kept(kwargs, request, destinations.of(app, message.queue, options).destination.queue)


def without_broker(message: Message) -> Kept:
    """For eager runs, which call no ``apply_async``."""
    ordinary, context = context_headers.split(message.headers)
    request: dict[str, Any] = ordinary | context
    if message.options:
        request |= request_fields(message.options)
    request.update(task=message.task, ignore_result=True, delivery_info={})
    return Kept(message_format.envelope(message.entries), request, message.queue)
