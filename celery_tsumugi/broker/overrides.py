"""Sends the message of a task that overrides ``apply_async``.

An override may change the call, decline it, raise, or send it later. Many take a lock, which a hook
of the task releases. So an override that has agreed is not simply asked again: we store an
`Approval` before the message leaves, and repeat the approved call while the lock is the node's.

The locks of celery_once and celery_singleton are recognised by their tasks' methods, so that
neither package is imported. To release any other, we call the task's ``after_return`` hook.
"""

import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, Protocol, TypeVar
from uuid import NAMESPACE_OID, uuid5

from celery import Task, states
from kombu.utils import json

from celery_tsumugi.broker import message_format
from celery_tsumugi.broker.calls import Call, arguments_of
from celery_tsumugi.broker.message_format import Arguments
from celery_tsumugi.codec.digests import digest
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.engine.cluster import approvals
from celery_tsumugi.engine.cluster.approvals import Approval
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.errors import StoreUnavailableError
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.messages import Declined

T = TypeVar("T")
logger = logging.getLogger("celery_tsumugi")


class Commit(Protocol):
    def __call__(self, rule: Callable[[Draft], T], /) -> T: ...


class OverriddenCall(Call):
    task: Task

    def __init__(self, commit: Commit, registry: Registry, *arguments: Any) -> None:
        super().__init__(registry, *arguments)
        self._registry, self._commit, self._entry = registry, commit, self.message.entries[0]
        # A copy, since the override may change `arguments` in place.
        self._given = arguments_of(registry, self.message.task, self.message.payload)
        self._fingerprint = _fingerprint(self._given)
        # The same for each try, so that a lock which holds it is known to be this node's.
        own_id = uuid5(NAMESPACE_OID, f"{self._entry.run_id}|{self._entry.dispatch_id}")
        self.task_id = self.celery_options.get("task_id") or str(own_id)
        self._approval: Approval | None = None
        self._retries = 0
        self._is_repeated = False
        # What the override has done to the arguments, and the options that it approved earlier.
        self._changes: dict[str, Any] = {}
        self._approved_options: dict[str, Any] = {}

    def is_needed(self) -> bool:
        node, self._approval = self._commit(partial(approvals.standing, entry=self._entry))
        self._retries = node.retries if node else 0
        return node is not None

    def _apply_async(self) -> None:
        approval, options = self._approval, self._routing() | {"origin": self.origin()}
        may_be_own = False
        if approval and approval.call is not None:
            self.task_id = options["task_id"] = approval.task_id
            is_same_call = approval.arguments == self._fingerprint
            if is_same_call:
                self._changes, self._approved_options = json.loads(approval.call)
                self.headers = self._approved_options.get("headers") or {}
            holder = _lock_holder(
                self.task, message_format.apply_changes(self._changes, *self._given)
            )
            if holder and holder in (approval.lock, approval.task_id):
                return self._repeat()
            may_be_own = holder is None and is_same_call
            # What it adds may come from the first caller, who is not here to be asked.
            if may_be_own and self._changes and not self._approved_options.get("connection"):
                return self._repeat()
            if holder is None and self._retries > approval.retries:
                options["retries"] = self._retries
        elif _lock_holds_task_id(self.task):
            # Any other override may choose the id.
            options["task_id"] = self.task_id
        options = _accepted(self.task, options)
        self.run(partial(self.task.apply_async, *self.marked_arguments(), **options))
        is_declined = isinstance(self.reason, Declined) and not self.transactions.has_callbacks()
        if is_declined and (may_be_own or _lock_holder(self.task, self._given) == self.task_id):
            self._repeat()

    def _routing(self) -> dict[str, Any]:
        """The queue is left out where the router chose it, so that the override may choose."""
        message, (args, kwargs) = self.message, self._given
        options = dict(self.celery_options)
        own = options.get("headers") or {}
        if headers := {**self.run_headers, **deepcopy(self.context), **own}:
            options["headers"] = headers
        routed = self._registry.queue_of(message.task, Args(*args, **kwargs), None)
        return options | ({"queue": message.queue} if message.queue not in ("", routed) else {})

    def _repeat(self) -> None:
        """Sends what the override has agreed to, through Celery's own ``apply_async``."""
        self._is_repeated = True
        stored = arguments_of(self._registry, self.message.task, self.message.payload)
        arguments = message_format.apply_changes(self._changes, *stored)
        options = {**self._approved_options, "task_id": self.task_id, "connection": None}
        self.run(partial(Task.apply_async, self.task, *arguments, **options))

    def envelope(self) -> dict[str, Any]:
        if not self._is_repeated:
            self._changes = message_format.changes_between(
                message_format.as_sent(self.task, self._given), self.sent
            )
        return message_format.envelope(self.message.entries, self._changes, asked=True)

    def settle(self) -> bool:
        """Stores the approval, or releases a lock that was taken for a message that stays here."""
        if self.has_message and self._store_approval():
            return True
        if self.sends and not self._is_repeated and not self.options.get("retries"):
            _release_lock(self.task, self.task_id, _lock_mark(self.task, self.sent), self.sent)
        return False

    def _store_approval(self) -> bool:
        """False if the node has moved on meanwhile."""
        options = {"connection": self.own_connection is not None}
        for name, value in self.options.items():
            value = getattr(value, "name", value) if name in ("queue", "exchange") else value
            is_nodes = name == "retries" or (name == "queue" and value == self.message.queue)
            if value is not None and not is_nodes and _json_or_none(value):
                options[name] = value
        lock, call = _lock_mark(self.task, self.sent), _json_or_none([self._changes, options])
        approval = Approval(self.task_id, self._fingerprint, lock, call, self._retries)
        try:
            return self._commit(partial(approvals.grant, entry=self._entry, approval=approval))
        except StoreUnavailableError:
            # The worker that claims the node stores one.
            return True


def implied_approval(
    task: Task, task_id: str, given: Arguments, sent: Arguments, retries: int
) -> Approval:
    """The approval for a message that has reached a worker without one."""
    call = _json_or_none([message_format.changes_between(given, sent), {}])
    return Approval(task_id, _fingerprint(given), _lock_mark(task, sent), call, retries)


def release_abandoned(
    registry: Registry, commit: Commit, task: Task, run_id: str, node_id: str
) -> None:
    """Releases the lock of a node that has ended without the hooks that would."""
    with suppress(StoreUnavailableError):
        if taken := commit(partial(approvals.take_abandoned, run_id=run_id, node_id=node_id)):
            approval, payload = taken
            made = json.loads(approval.call)[0] if approval.call else {}
            arguments = message_format.apply_changes(
                made, *arguments_of(registry, task.name, payload)
            )
            _release_lock(task, approval.task_id, approval.lock, arguments)


def _fingerprint(arguments: Arguments) -> str:
    return digest(message_format.text_of([arguments[0], sorted(arguments[1].items())]))


def _json_or_none(value: object) -> str | None:
    with suppress(TypeError, ValueError):
        return str(json.dumps(value))
    return None


def _accepted(task: Task, options: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(task.apply_async).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return options
    return {name: value for name, value in options.items() if name in parameters}


def _lock_holds_task_id(task: Task) -> bool:
    """Whether the lock is marked with the id of its message."""
    return hasattr(type(task), "singleton_backend")


def _lock_holder(task: Task, arguments: Arguments) -> str | None:
    """What marks the lock's holder; empty if the lock is free, and None if it cannot be read."""
    if _lock_holds_task_id(task):
        return str(task.get_existing_task_id(task.generate_lock(task.name, *arguments)) or "")
    if client := getattr(getattr(task, "once_backend", None), "redis", None):
        return str(client.get(task.get_key(*arguments)) or "")
    return None


def _lock_mark(task: Task, arguments: Arguments) -> str | None:
    """As `_lock_holder`, but None also if the lock's server fails."""
    with suppress(Exception):
        return _lock_holder(task, arguments)
    return None


def _release_lock(task: Task, task_id: str, own_mark: str | None, arguments: Arguments) -> None:
    """Releases the lock of a message whose hooks will never run, unless another holds it now."""
    try:
        if (found := _lock_holder(task, arguments)) is None:
            task.after_return(states.REVOKED, None, task_id, *arguments, None)
        elif found and found in (own_mark, task_id):
            if _lock_holds_task_id(task):
                task.release_lock(*arguments)
            else:
                task.once_backend.clear_lock(task.get_key(*arguments))
    except Exception:
        logger.exception("Could not release the lock of task %s[%s].", task.name, task_id)
