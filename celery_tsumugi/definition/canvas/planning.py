"""Makes the jobs of a canvas from what the recorder has noted. They are plain data.

A small chain or group holds its parts. A large one names pages of the plan, so that no commit and
no node has to hold it whole.
"""

import json
import secrets
from collections import UserList
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from reprlib import repr as brief
from typing import Any

from celery import Signature
from celery.result import GroupResult
from celery.utils.functional import maybe_list
from celery.utils.time import maybe_make_aware
from kombu.exceptions import EncodeError
from kombu.utils import json as kombu_json

from celery_tsumugi import compat
from celery_tsumugi.blocks import contextmanager
from celery_tsumugi.codec.values import dumps
from celery_tsumugi.definition.canvas import result_trees, serializing
from celery_tsumugi.definition.canvas.recorder import Group, Recorder, Send, Steps, sends_in
from celery_tsumugi.definition.canvas.serializing import Payload
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.definition.runnable import refusing
from celery_tsumugi.engine.children import staging
from celery_tsumugi.errors import InvalidInputError, UnstorableValueError
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.canvas import PASSED_ON, STAND_IN, Piece
from celery_tsumugi.model.jobs import Job, Launch
from celery_tsumugi.model.names import check_seconds
from celery_tsumugi.model.node_fields import Role
from celery_tsumugi.model.shape import Kind, Shape
from celery_tsumugi.model.transaction import PAGE

# Celery unfolds a canvas by recursion, which by default ends at about 60 levels.
MAX_DEPTH = 50
# A node's record holds its options, and travels in its message.
MAX_OPTIONS = 2**16
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep, or one of its links leads back to itself"
# A chain or group of up to this many bytes is stored in its own node.
_SMALL = 2**16
# The most later steps that `request.chain` shows. A task that pops one must not seem to end it.
_STAND_INS = 10
_TASK_IDS_PER_PIECE = 5 * PAGE
# The run takes care of these, or they mean something only in the caller's process.
_NOT_SENT = (
    *("chain", "chord", "link", "link_error", "countdown", "eta", "queue", "app"),
    *("producer", "publisher", "connection", "router", "result_cls"),
)


@contextmanager
def bounded() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise InvalidInputError(f"the canvas cannot be stored: {_TOO_DEEP}") from None


@contextmanager
def storing() -> Iterator[None]:
    """For our own API. A call of Celery's raises what it does in Celery."""
    try:
        with bounded():
            yield
    except EncodeError as error:
        raise UnstorableValueError(f"the canvas cannot be stored: {error}") from error


def fresh(sig: Any, registry: Registry) -> Signature:
    """Copies a signature and all those in it, since Celery freezes them in place."""
    if not isinstance(sig, Signature):
        sig = registry.app.signature(sig)
    _check_name(sig.task, sig.kwargs)
    twin = dict.__new__(type(sig))
    dict.update(twin, sig, kwargs=dict(sig.kwargs), options=dict(sig.options))
    vars(twin).update(vars(sig))
    for name in {"link", "link_error"} & twin.options.keys():
        twin.options[name] = [fresh(each, registry) for each in maybe_list(sig.options[name]) or ()]
    if sig.subtask_type == "chord" and sig.kwargs.get("body") is None:
        raise InvalidInputError("a chord needs its body here: chord(header, body)")
    if sig.subtask_type in ("chain", "group", "chord"):
        for name in {"tasks", "header", "body"} & twin.kwargs.keys():
            if isinstance(part := twin.kwargs[name], dict):
                twin.kwargs[name] = fresh(part, registry)
            elif part is not None:
                twin.kwargs[name] = [fresh(each, registry) for each in part]
    return twin


def _check_name(name: object, kwargs: Mapping[str, Any]) -> None:
    if name in ("celery.map", "celery.starmap", "celery.chunks"):
        mapped = kwargs.get("task")
        name = mapped.get("task") if isinstance(mapped, dict) else mapped
    if not (isinstance(name, str) and name.isprintable() and name):
        raise InvalidInputError(f"a signature needs the name of a task, not {name!r}")
    if name.startswith("tsumugi."):
        raise InvalidInputError(f"{name!r} is internal, and cannot be part of a canvas")


def unfold(
    registry: Registry, sig: Signature, arguments: Args[...], options: Mapping[str, Any]
) -> tuple[Steps, Any]:
    """Gives the steps of a call, and Celery's result. The signature stays as it is."""
    recorder = Recorder(registry.app)
    given = {**options}
    for name in {"link", "link_error"} & given.keys():
        given[name] = given[name] and [fresh(each, registry) for each in maybe_list(given[name])]
    call = partial(fresh(sig, registry).apply_async, arguments.args, arguments.kwargs, **given)
    try:
        result = recorder.run(call)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"Celery refuses the call of this canvas: {error}") from error
    recorder.watch(None)
    return recorder.calls[0], result


def launch(
    registry: Registry, steps: Steps, result: Any, name: str | None, options: Mapping[str, Any]
) -> tuple[Launch, list[Piece]]:
    """Gives the run of a canvas, and the pieces of its plan."""
    match steps:
        case [Group([[*_, Group()] as only])]:
            # Celery gives the result of that one member in place of the group's.
            steps = only
        case [*_, Send()] if isinstance(result, GroupResult):
            # A group that had one member left is sent as that member, but its result is a group's.
            steps = [Group([steps])]
    planner = Planner(registry, options, paged=True)
    job = planner.root([steps])
    pages, group_ids = result_trees.dump(result)
    planner.pages |= pages
    planner.task_ids |= dict.fromkeys(group_ids)
    first = next(sends_in(steps), None)
    shape = Shape.canvas(name or (_listed_name(first) if first else "celery.group"))
    return Launch(shape, "", job, plan=secrets.token_hex(10)), planner.pieces()


def _listed_name(send: Send) -> str:
    """A map is listed under the task that it calls."""
    return str(send.options.get("route_name") or send.name)


class Planner:
    """``options`` are node options in stored form, for each task."""

    def __init__(self, registry: Registry, options: Mapping[str, Any], *, paged: bool) -> None:
        self._registry = registry
        self._options = dict(options)
        self._paged = paged
        self._limit = registry.settings.max_value_size
        self._prefix = secrets.token_hex(4)
        self._containers = 0
        self.pages: dict[str, str] = {}
        self.task_ids: dict[str, None] = {}
        self.nodes = 0

    def root(self, calls: Sequence[Steps], key: str = "") -> Job:
        """Gives one job for all that were sent side by side."""
        steps: Steps = calls[0] if len(calls) == 1 else [Group(list(calls))]
        return self.chain(steps)._replace(key=key, role=None)

    def chain(self, steps: Steps, following: int = 0, depth: int = 0) -> Job:
        """``following`` counts the steps that come after it, for a replacement."""
        last = len(steps) - 1
        jobs = [
            self._step(step, last - index + following, index < last, depth + 1)
            for index, step in enumerate(steps)
        ]
        return self._container(Kind.CHAIN, jobs)

    def set_aside(self, jobs: Sequence[Job]) -> list[str]:
        """Writes jobs on pages, and gives the names of those."""
        self._containers += 1
        pages = {
            f"{self._prefix}.{self._containers}:{number}": dumps([job.data() for job in chunk])
            for number, chunk in enumerate(staging.chunks(jobs))
        }
        self.pages |= pages
        return list(pages)

    def pieces(self) -> list[Piece]:
        """There is at least one."""
        pieces: list[Piece] = []
        pages: dict[str, str] = {}
        size, ids = 0, list(self.task_ids)
        for name, text in self.pages.items():
            if pages and size + len(text) > staging.MAX_BYTES:
                pieces.append(Piece(pages, []))
                pages, size = {}, 0
            pages[name], size = text, size + len(text)
        while len(ids) > _TASK_IDS_PER_PIECE:
            pieces.append(Piece({}, ids[-_TASK_IDS_PER_PIECE:]))
            del ids[-_TASK_IDS_PER_PIECE:]
        return [*pieces, Piece(pages, ids)]

    def _step(self, step: Send | Group, following: int, has_next: bool, depth: int) -> Job:
        if isinstance(step, Send):
            return self._task(step, following, has_next)
        if depth > MAX_DEPTH:
            raise InvalidInputError(f"the canvas cannot be stored: {_TOO_DEEP}")
        members = [
            self._step(steps[0], 0, False, depth + 1)
            if len(steps) == 1
            else self.chain(steps, 0, depth + 1)
            for steps in step.members
        ]
        return self._container(Kind.GROUP, members)._replace(role=Role(has_next=has_next))

    def _container(self, kind: Kind, jobs: Sequence[Job]) -> Job:
        self._count_node()
        parts: dict[str, Any] = {"count": len(jobs)}
        sizes = [job.size for job in jobs]
        if self._paged and (len(jobs) > PAGE or sum(sizes) > _SMALL):
            names = self.set_aside(jobs)
            queues = sorted({job.queue for job in jobs})[:2]
            pages = [names[0].partition(":")[0], len(names)]
            parts |= {"pages": pages, "largest": max(sizes), "queues": queues}
        else:
            parts["jobs"] = [job.data() for job in jobs]
        return Job("", jobs[0].queue if jobs else "", kind=kind, role=Role(), parts=parts)

    def _task(self, send: Send, following: int, has_next: bool) -> Job:
        self._count_node()
        _check_name(send.name, send.kwargs)
        if STAND_IN in send.options:
            raise InvalidInputError(PASSED_ON)
        registry, given, what = self._registry, send.options, f"the arguments of {send.name!r}"
        serializer = serializer_of(registry, send.name, given)
        # The stand-in keeps the other arguments in their positions.
        before = (None,) * send.takes_previous
        task = registry.task(send.name)
        args, kwargs = compat.dumped_arguments(task, (*before, *send.args), send.kwargs)
        arguments = [list(args)[len(before) :], dict(kwargs)]
        payload = Payload(
            serializing.dumps(arguments, serializer, self._limit, what),
            children=send.children,
            following=min(following, _STAND_INS),
            ends_chain=send.is_step and not following,
            in_header=given.get("chord") is not None,
        )
        if callbacks := self._callbacks(send):
            what = f"the links of {send.name!r}"
            payload.callbacks = serializing.dumps(callbacks, serializer, self._limit, what)
        self.task_ids.update(dict.fromkeys(filter(None, (given["task_id"], given.get("group_id")))))
        role = Role(
            has_next, send.takes_previous, "link_error" in callbacks, "header_error" in callbacks
        )
        options = self._options | _delay(registry, send.name, given)
        options["celery_options"] = celery_options(registry, send.name, given)
        return Job(payload.dump(), self._queue_of(send), options, task=send.name, role=role)

    def _callbacks(self, send: Send) -> dict[str, Any]:
        found: dict[str, Any] = {
            name: [fresh(each, self._registry) for each in signatures]
            for name in ("link", "link_error")
            if (signatures := maybe_list(send.options.get(name)))
        }
        if send.header_error:
            task_id, errbacks = send.header_error
            found["header_error"] = [task_id, [fresh(each, self._registry) for each in errbacks]]
        return found

    def _queue_of(self, send: Send) -> str:
        """Gives nothing where only the router of the process that sends the task can tell."""
        queue = send.options.get("queue") or self._options.get("queue")
        if queue := getattr(queue, "name", queue):
            return str(queue)
        registry = self._registry
        is_known = registry.task(send.name) is not None and registry.has_static_routes
        if is_known and "route_name" not in send.options:
            return registry.queue_of(send.name, Args(), None)
        return ""

    def _count_node(self) -> None:
        self.nodes += 1
        if self.nodes > (limit := self._registry.settings.max_nodes):
            raise InvalidInputError(f"the canvas has more than {limit} nodes (tsumugi_max_nodes)")


def serializer_of(registry: Registry, name: str, options: Mapping[str, Any]) -> str:
    own = options.get("serializer") or getattr(registry.task(name), "serializer", None)
    return str(own or registry.app.conf.task_serializer)


def pickling_task(registry: Registry, *parts: Any) -> str | None:
    """Finds a task that pickles its arguments, in signatures, their options or lists of them."""
    unseen, seen = list(parts), set()
    while unseen:
        part = unseen.pop()
        # A bare iterator would be used up. Celery wraps a generator in a list that remembers.
        if id(part) in seen or not isinstance(part, dict | list | tuple | UserList):
            continue
        seen.add(id(part))
        if not isinstance(part, dict):
            unseen.extend(part)
        elif part.get("subtask_type") in ("chain", "group", "chord"):
            unseen += part["kwargs"], part["options"]
        elif name := part.get("task"):
            if serializing.is_pickle(serializer_of(registry, name, part.get("options") or {})):
                return str(name)
            unseen.append(part.get("options"))
        else:
            unseen += map(part.get, ("tasks", "header", "body", "link", "link_error"))
    return None


def _delay(registry: Registry, name: str, options: Mapping[str, Any]) -> dict[str, float]:
    """A delay is kept in the store, so that no worker has to hold the message meanwhile."""
    if countdown := options.get("countdown"):
        with refusing(InvalidInputError):
            is_past = isinstance(countdown, int | float) and countdown < 0
            what = f"the countdown of {name!r}"
            return {"delay": 0 if is_past else check_seconds(countdown, what)}
    if eta := options.get("eta"):
        eta = _time(eta, f"the eta of {name!r}")
        return {"not_before": maybe_make_aware(eta, registry.app.timezone).timestamp()}
    return {}


def _time(value: object, what: str) -> datetime:
    """A signature that was rebuilt from JSON may have it as text."""
    with suppress(ValueError):
        value = datetime.fromisoformat(value) if isinstance(value, str) else value
    if not isinstance(value, datetime):
        raise InvalidInputError(f"{what} must be a datetime, not {brief(value)}")
    return value


def celery_options(registry: Registry, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the options for the task's ``apply_async``, in stored form."""
    if (connection := given.get("connection")) is not None:
        own = registry.app.connection_for_write()
        if connection.as_uri() != own.as_uri():
            raise InvalidInputError(f"{name!r} has a connection to another broker than the app's")
    options = {k: v for k, v in given.items() if v is not None and k not in _NOT_SENT}
    if not isinstance(options.get("expires", 0), int | float):
        _time(options["expires"], f"the expires of {name!r}, if it is not seconds,")
    if not isinstance(options.get("headers", {}), Mapping):
        raise InvalidInputError(f"the headers of {name!r} must be a dict")
    if "exchange" in options:
        options["exchange"] = getattr(options["exchange"], "name", options["exchange"])
    try:
        text = kombu_json.dumps(options)
    except TypeError as error:
        raise UnstorableValueError(f"the options of {name!r} cannot be stored: {error}") from None
    if len(text) > MAX_OPTIONS:
        raise InvalidInputError(
            f"the options of {name!r} take more than {MAX_OPTIONS} bytes; put data in its arguments"
        )
    stored: dict[str, Any] = json.loads(text)
    return stored
