"""Asks a task's ``apply_async`` for a node's message, and honours what it answers.

An override may change the call, decline it, raise, or send it later. `engine.permits` says why one
that has agreed is not simply asked again.
"""

import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar
from uuid import NAMESPACE_OID, uuid5

from celery import Task
from celery.exceptions import SoftTimeLimitExceeded
from kombu.exceptions import OperationalError
from kombu.utils import json

from celery_tsumugi.broker import changes, locks, message_format
from celery_tsumugi.broker.calls import Call
from celery_tsumugi.codec.digests import digest
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.engine.cluster import approvals
from celery_tsumugi.engine.cluster.approvals import Approval
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.errors import InvalidInputError, StoreUnavailableError
from celery_tsumugi.model.args import Args, decode_payload
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.messages import Declined, Deferred, Message

logger = logging.getLogger("celery_tsumugi")

T = TypeVar("T")

# Why a call has no message to send. None stands for an outage, as in a `Receipt`.
Holdup = Failure | Declined | Deferred | None


class Commit(Protocol):
    def __call__(self, rule: Callable[[Draft], T], /) -> T: ...


def arguments_of(registry: Registry, name: str, payload: str) -> message_format.Arguments:
    try:
        return registry.arguments(name, payload)
    except InvalidInputError:
        # The worker that runs it may have other types, and has the last word.
        return decode_payload(payload)


def fingerprint(arguments: message_format.Arguments) -> str:
    return digest(changes.text_of([arguments[0], sorted(arguments[1].items())]))


def bare_call(given: message_format.Arguments, sent: message_format.Arguments) -> str | None:
    """A approval's ``call`` where only the arguments are known."""
    with suppress(TypeError, ValueError):
        return str(json.dumps([changes.between(given, sent), {}]))
    return None


def holdup(call: Call, function: Callable[[], object]) -> tuple[bool, Holdup]:
    """Runs the call. Tells whether it gave the node's message, and otherwise why not."""
    result, raised = None, None
    try:
        result = call.run(function)
    except Exception as error:
        raised = error
    # Another thread of the override's may be sending.
    with call.lock:
        call.has_returned = True
        return _judge(call, result, raised)


def _judge(call: Call, result: object, raised: Exception | None) -> tuple[bool, Holdup]:
    name = call.message.task
    if isinstance(raised, SoftTimeLimitExceeded):
        return bool(call.publications), None
    if call.has_called_body:
        return False, refusal(name, "runs the task itself")
    if call.sends > 1:
        return False, refusal(name, "sends the task more than once")
    if call.error:
        is_outage = isinstance(call.error, OSError | OperationalError | SoftTimeLimitExceeded)
        return False, None if is_outage else Failure.of(call.error)
    if call.publications:
        if raised:
            logger.error("The apply_async of %s raised after it had sent.", name, exc_info=raised)
        return True, None
    if call.sends:
        return False, refusal(name, "goes to an amqp class that ignores the producer it is given")
    if raised:
        failure = Failure.of(raised)
        if locks.is_decline(raised):
            return False, Declined(f"declined to send it: {failure.summary}")
        return False, Declined(f"raised {failure.summary}", failure)
    if getattr(result, "id", None) in call.others:
        return False, refusal(name, "sends another task in its place")
    return False, Declined("declined to send it, as it does while another call holds its lock")


def refusal(name: str, fault: str) -> Failure:
    return Failure(
        f"the apply_async of {name!r} {fault}, but a node needs exactly one message of its own "
        "task. Use a task without that override as the node."
    )


class Asking:
    """One message of a task that has an override."""

    def __init__(self, registry: Registry, commit: Commit, task: Task, message: Message) -> None:
        self._registry, self._commit = registry, commit
        self._task, self._message, self._entry = task, message, message.entries[0]
        self._given = self.fresh_arguments()
        self._fingerprint = fingerprint(self._given)
        # The same for each try, so that a lock which holds it is known to be this node's.
        self.task_id = str(uuid5(NAMESPACE_OID, f"{self._entry.run_id}|{self._entry.dispatch_id}"))
        self._approval: Approval | None = None
        self._retries = 0
        self._is_repeated = False
        # What the override did when it gave the approval.
        self._changes: dict[str, Any] = {}
        self._options: dict[str, Any] = {}

    def fresh_arguments(self) -> message_format.Arguments:
        return arguments_of(self._registry, self._message.task, self._message.payload)

    def is_needed(self) -> bool:
        """Reads the approval. False if the node has moved on."""
        node, approval = self._commit(partial(approvals.standing, entry=self._entry))
        self._retries = node.retries if node else 0
        if approval and approval.call is not None:
            self._approval, self.task_id = approval, approval.task_id
            if approval.arguments == self._fingerprint:
                self._changes, self._options = json.loads(approval.call)
        return node is not None

    def envelop(self, call: Call) -> dict[str, Any]:
        found = self._changes
        if not self._is_repeated:
            found = changes.between(changes.as_sent(self._task, self._given), call.sent)
        return message_format.envelope(self._message.entries, found, asked=True)

    def ask(self, call: Call, is_deferred: Callable[[], bool]) -> tuple[bool, Holdup]:
        approval, task = self._approval, self._task
        call.headers = self._options.get("headers") or {}
        args, kwargs = call.marked()
        options: dict[str, Any] = {"origin": call.origin()}
        # Otherwise the override may choose the id.
        if approval or locks.holds_task_id(task):
            options["task_id"] = self.task_id
        may_be_own = False
        if approval:
            holder = locks.holder(task, changes.apply(self._changes, *self._given))
            if holder and holder in (approval.lock, approval.task_id):
                return self._repeat(call)
            may_be_own = holder is None and approval.arguments == self._fingerprint
            # What it adds may come from the first caller, who is not here to be asked.
            if may_be_own and self._changes and not self._options.get("connection"):
                return self._repeat(call)
            if holder is None and self._retries > approval.retries:
                options["retries"] = self._retries
        options = _accepted(task, options | self._routing())
        is_sent, why = holdup(call, lambda: task.apply_async(args, kwargs, **options))
        if (
            isinstance(why, Declined)
            and not is_deferred()
            and (may_be_own or locks.holder(task, self._given) == self.task_id)
        ):
            return self._repeat(call)
        return is_sent, why

    def _routing(self) -> dict[str, Any]:
        """The queue is left out where the router chose it, so that the override may choose."""
        message, (args, kwargs) = self._message, self._given
        options: dict[str, Any] = {"headers": dict(message.headers)} if message.headers else {}
        routed = self._registry.routes.queue_of(message.task, Args(*args, **kwargs), None)
        return options | ({"queue": message.queue} if message.queue not in ("", routed) else {})

    def _repeat(self, call: Call) -> tuple[bool, Holdup]:
        """Sends what the override has agreed to, from just below it."""
        self._is_repeated = True
        arguments = changes.apply(self._changes, *self.fresh_arguments())
        options = {**self._options, "task_id": self.task_id, "connection": None}
        return holdup(call, lambda: Task.apply_async(self._task, *arguments, **options))

    def keep_approval(self, call: Call) -> bool:
        """Before the message leaves. False if the node has moved on meanwhile."""
        approval = Approval(call.task_id, self._fingerprint, retries=self._retries)
        with suppress(Exception):
            approval.lock = locks.holder(self._task, call.sent)
        with suppress(TypeError, ValueError):
            approval.call = json.dumps(
                [message_format.changes_in(call.envelope), self._storable(call)]
            )
        try:
            is_needed = self._commit(partial(approvals.grant, entry=self._entry, approval=approval))
        except StoreUnavailableError:
            # The worker that claims the node stores one.
            return True
        if not is_needed:
            self.give_up(call)
        return is_needed

    def give_up(self, call: Call) -> None:
        """Releases a lock that was taken just now, for a message that will not leave."""
        if call.sends and not self._is_repeated and not call.options.get("retries"):
            mark = None
            with suppress(Exception):
                mark = locks.holder(self._task, call.sent)
            locks.release(self._task, call.task_id, mark, call.sent)

    def _storable(self, call: Call) -> dict[str, Any]:
        options = {"connection": call.own_connection is not None}
        for name, value in call.options.items():
            value = getattr(value, "name", value) if name in ("queue", "exchange") else value
            is_nodes = name == "retries" or (name == "queue" and value == self._message.queue)
            if value is not None and not is_nodes:
                with suppress(TypeError, ValueError):
                    json.dumps(value)
                    options[name] = value
        return options


def _accepted(task: Task, options: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(task.apply_async).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return options
    return {name: value for name, value in options.items() if name in parameters}


def release_abandoned(
    registry: Registry, commit: Commit, task: Task, run_id: str, node_id: str
) -> None:
    """Frees the key of a node that has ended without the hooks that would."""
    with suppress(StoreUnavailableError):
        if taken := commit(partial(approvals.take_abandoned, run_id=run_id, node_id=node_id)):
            approval, payload = taken
            made = json.loads(approval.call)[0] if approval.call else {}
            arguments = changes.apply(made, *arguments_of(registry, task.name, payload))
            locks.release(task, approval.task_id, approval.lock, arguments)
