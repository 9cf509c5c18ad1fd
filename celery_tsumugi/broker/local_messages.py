"""Gives a message that stays in its process the form in which a pool process would have got it.

It follows what a broker and Celery's ``Request`` do, so that a task cannot tell the difference.
"""

from collections.abc import Mapping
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
# AMQP drops any others.
_OF_AMQP = frozenset(
    """app_id application_headers cluster_id content_encoding content_type correlation_id
    delivery_mode expiration message_id priority reply_to timestamp type user_id""".split()  # noqa: SIM905
)
_OF_TRANSPORT = frozenset({"body_encoding", "content_encoding", "content_type"})


def received(app: Celery, message: Message, made: Publication, call: object) -> Kept:
    (_, kwargs, embed), options = made
    request = dict(options["headers"])
    for name in request.keys() - CELERY_HEADERS:
        if type(request[name]) is not str:
            # On the way it would have become a copy, of JSON's types.
            request[name] = json.loads(json.dumps(request[name]))
    properties = {k: options[k] for k in options.keys() - _NOT_PROPERTIES if options[k] is not None}
    properties["application_headers"] = options["headers"]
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
    queue = (
        destinations.of(app, message.queue, options).destination.queue if exchange else routing_key
    )
    return Kept(kwargs, request, queue, call)


def add_delivery(request: dict[str, Any], carrier: Mapping[str, Any], tag: str) -> None:
    """Adds what a transport and a worker add, as they have to the message that did come.

    No other delivery may have this ``tag``.
    """
    request["hostname"] = carrier.get("hostname") or ""
    if (own := request.get("properties")) and (theirs := carrier.get("properties")):
        for name in _OF_TRANSPORT.intersection(theirs):
            own[name] = theirs[name]
        if "delivery_tag" in theirs:
            own["delivery_tag"] = tag
        # Only AMQP has this property, and only the other transports have `delivery_info`.
        if "application_headers" in theirs:
            request["properties"] = {name: own[name] for name in _OF_AMQP.intersection(own)}
        else:
            del own["application_headers"]
            way = request["delivery_info"]
            own["delivery_info"] = {"exchange": way["exchange"], "routing_key": way["routing_key"]}


def without_broker(message: Message) -> Kept:
    """For eager runs, which call no ``apply_async``."""
    ordinary, context = context_headers.split(message.headers)
    request: dict[str, Any] = ordinary | context
    if message.options:
        request |= request_fields(message.options)
    request.update(task=message.task, ignore_result=True, delivery_info={})
    return Kept(message_format.envelope(message.entries), request, message.queue)
