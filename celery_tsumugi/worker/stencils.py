"""Repeats a task's message with another body, where ``apply_async`` could only make the same.

Celery's path to the producer costs more than a node's claim. It is needed whenever anything can
see or change a message on the way: a signal, an override, a tracer's patch or a router function.
"""

import os
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

from celery import Task, signals, uuid
from celery.utils.saferepr import saferepr

from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.model.jobs import Message
from celery_tsumugi.worker import wire

_WATCHERS = signals.before_task_publish, signals.after_task_publish, signals.task_sent
_receivers = attrgetter("receivers")


@dataclass(frozen=True, eq=False)
class Stencil:
    """What ``apply_async`` once gave to the producer."""

    embed: dict[str, Any]
    options: dict[str, Any]

    def options_with(self, headers: dict[str, Any]) -> dict[str, Any]:
        return self.options | {"headers": headers, "correlation_id": headers["id"]}


class Stencils:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._cut: dict[object, Stencil] = {}

    def find(self, task: Task, message: Message) -> Stencil | None:
        stencil = self._cut.get(_kind(message))
        return stencil if stencil and self._is_unwatched(task) else None

    def keep(self, task: Task, message: Message, stencil: Stencil) -> None:
        conf = self._registry.app.conf
        varies = task.expires or conf.task_send_sent_event or not self._registry.routes.are_static
        if not varies and self._is_unwatched(task):
            for name in message.headers or ():
                del stencil.options["headers"][name]
            self._cut.setdefault(_kind(message), stencil)

    def fill(
        self, stencil: Stencil, message: Message, given: wire.Arguments
    ) -> tuple[Any, dict[str, Any]]:
        """Gives the body and the headers."""
        amqp, task_id = self._registry.app.amqp, uuid()
        headers = {
            **stencil.options["headers"],
            "id": task_id,
            "root_id": task_id,
            "argsrepr": self._repr(given[0] or (), amqp.argsrepr_maxsize),
            "kwargsrepr": self._repr(given[1], amqp.kwargsrepr_maxsize),
            **(message.headers or {}),
        }
        return ((), wire.envelope(message.entries), stencil.embed), headers

    def _repr(self, arguments: object, size: int) -> object:
        return saferepr(arguments, size, maxlevels=self._levels) if arguments else repr(arguments)

    @cached_property
    def _levels(self) -> object:
        return self._registry.app.conf.task_repr_maxlevels

    def _is_unwatched(self, task: Task) -> bool:
        app = self._registry.app
        # A message sent from inside a task names that as its parent.
        if any(map(_receivers, _WATCHERS)) or app.current_worker_task:
            return False
        return all(map(is_unpatched, (task.apply_async, task.shadow_name, app.send_task)))


def _kind(message: Message) -> object:
    # A run's headers take the place of the route's.
    return os.getpid(), message.task, message.queue, bool(message.headers)


def is_unpatched(method: Any, package: str = "celery.app.") -> bool:
    return not hasattr(method, "__wrapped__") and method.__module__.startswith(package)
