"""Gives a node's task what Celery gives a task in a canvas: its links, its chain and its chord.

While the body runs, its request has its links and stand-ins for its chain and chord. They are taken
off afterwards, or the tracer would send them. What Celery would send for the task is recorded
instead, and is stored with the attempt's outcome.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace as with_fields
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from celery import Signature, group
from kombu.exceptions import EncodeError

from celery_tsumugi.body import request_chain
from celery_tsumugi.body.attempt import Attempt
from celery_tsumugi.codec.values import loads
from celery_tsumugi.definition.canvas import planning, serializing
from celery_tsumugi.definition.canvas.planning import Planner
from celery_tsumugi.definition.canvas.recorder import Recorder, Send, Steps, sends_in
from celery_tsumugi.definition.canvas.serializing import Payload
from celery_tsumugi.engine.cluster import messages
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.errors import (
    NonRecoverableError,
    UnstorableValueError,
    ValueTooLargeError,
)
from celery_tsumugi.model import keys
from celery_tsumugi.model.canvas import REPLACEMENT, UNSTORABLE
from celery_tsumugi.model.jobs import Job
from celery_tsumugi.model.node_fields import Role
from celery_tsumugi.model.outcomes import Outcome
from celery_tsumugi.model.records import NodeRecord

T = TypeVar("T")
OutcomeT = TypeVar("OutcomeT", bound=Outcome)

# `retry()` may change these for the later attempts.
_RETRY_OPTIONS = "priority", "time_limit", "soft_time_limit"


def payload_of(attempt: Attempt) -> Payload:
    node = attempt.node
    if node.role:
        return Payload.parse(attempt.payload)
    return Payload("", following=bool(node.declared and node.run.shape.successors[node.id]))


def with_canvas(attempt: Attempt, body: Callable[[], T]) -> T:
    """Calls the body while its request has its links and stand-ins."""
    payload, request, use = payload_of(attempt), attempt.task.request, attempt.celery
    app = attempt.registry.app
    own = serializing.loads(app, payload.own_steps) if payload.own_steps else []
    following = 0 if payload.halts else payload.following
    chain = request_chain.lend(following, own, in_canvas=attempt.node.role is not None)
    request.chain = chain if chain or payload.ends_chain or payload.halts else None
    request.chord = request_chain.stand_in(in_canvas=True) if payload.in_header else None
    use.added_before, use.children = payload.added or (), payload.children or ()
    if payload.callbacks:
        stored = serializing.loads(app, payload.callbacks)
        # As signatures, since `replace()` cannot link plain dicts to every canvas.
        request.callbacks, request.errbacks = (
            [app.signature(each) for each in stored.get(name, ())] or None
            for name in ("link", "link_error")
        )
    try:
        value = body()
        use.own_steps, use.halts = request_chain.read(request.chain, payload.following)
        return value
    finally:
        use.halts = use.halts or (payload.following > 0 and not request.chain)
        use.callbacks, use.errbacks = request.callbacks, request.errbacks
        request.chain = request.chord = request.callbacks = request.errbacks = None


def encode_result(attempt: Attempt, value: object) -> str:
    """A value that the serializer refuses fails only the task that takes it, as in Celery."""
    task = attempt.task
    try:
        return _dumps(attempt, task.backend.prepare_value(value), f"the result of {task.name!r}")
    except (EncodeError, UnstorableValueError, ValueTooLargeError) as error:
        if isinstance(error, EncodeError) or task.request.ignore_result:
            return f"{UNSTORABLE}the result of {task.name!r} cannot be passed on: {error}"
        raise NonRecoverableError(str(error)) from error


def send_links(attempt: Attempt, value: object) -> None:
    """Does what Celery's tracer does after a success."""
    request, app, use = attempt.task.request, attempt.registry.app, attempt.celery
    sigs = [app.signature(each) for each in use.callbacks or ()]
    if len(sigs) > 1 and (single := [each for each in sigs if not isinstance(each, group)]):
        sigs = [*(each for each in sigs if isinstance(each, group)), group(single, app=app)]
    options = {"parent_id": request.id, "root_id": request.root_id or request.id}
    for sig in sigs:
        record_links(attempt, partial(sig.apply_async, (value,), **options))
    if use.own_steps:
        *rest, first = use.own_steps
        _insert(attempt, partial(app.signature(first).apply_async, (value,), chain=rest, **options))
    if use.children and not (use.halts or use.inserts):
        request.children.extend(map(_Child, use.children))


def _insert(attempt: Attempt, send: Callable[[], object]) -> None:
    """Takes the steps that the task has added to its chain. With none after them, they are a link.

    That is as in Celery, where the canvas's result is still that of its last step.
    """
    use, payload = attempt.celery, payload_of(attempt)
    calls, _ = _record(attempt, send)
    if use.halts or not payload.following:
        use.linked += calls
    elif any(sends_in(steps := calls[0])):
        if isinstance(last := steps[-1], Send):
            last.children = payload.children or []
        with planning.bounded():
            job = planner_of(attempt).chain(steps, payload.following)
        use.replacement, use.inserts = job._replace(key=REPLACEMENT), True


class _Child:
    """A result in ``request.children``. A real one would subscribe to each member of a group."""

    def __init__(self, ids: Any) -> None:
        self.id, self._ids = ids[0][0], ids

    def as_tuple(self) -> Any:
        return self._ids


def record_links(attempt: Attempt, send: Callable[[], object]) -> None:
    attempt.celery.linked += _record(attempt, send)[0]


def add_to_chord(attempt: Attempt, sig: Signature, lazy: bool = False) -> Any:
    """What is added is sent with the task's success, so that a resume adds nothing twice."""
    request = attempt.task.request
    if not request.chord:
        raise ValueError("Current task is not member of any chord")
    lineage = {"group_id": request.group, "group_index": request.group_index}
    sig.set(chord=request.chord, root_id=request.root_id, **lineage)
    _record(attempt, sig.freeze)

    def apply_async(*args: Any, **options: Any) -> Any:
        calls, result = _record(attempt, partial(type(sig).apply_async, sig, *args, **options))
        with planning.bounded():
            job = planner_of(attempt).chain(calls[0])
        key = f"added.{len(attempt.spawned)}"
        attempt.spawned[key] = job._replace(key=key, role=Role(is_added=True))
        return result

    sig.apply_async = apply_async
    return sig if lazy else sig.delay()


def spawned(attempt: Attempt) -> list[Job]:
    """Gives the attempt's children, with what was added to the chord before each ``retry()``."""
    jobs = list(attempt.spawned.values())
    if not (pages := attempt.celery.added_before):
        return jobs

    def read(name: str, draft: Draft, node: NodeRecord) -> Any:
        return draft.data.peek(keys.plan(node.run.plan_id, name))

    texts = (attempt.commit(partial(read, name)) or "[]" for name in pages)
    jobs[:0] = (Job.parse(data) for text in texts for data in loads(text))
    return [job._replace(key=f"added.{n}") if _is_added(job) else job for n, job in enumerate(jobs)]


def _is_added(job: Job) -> bool:
    return job.role is not None and job.role.is_added


def retry_of(attempt: Attempt, signature: Signature) -> tuple[str, bool]:
    """Gives the payload for the next attempt, and tells whether that has all its arguments."""
    request, payload = attempt.task.request, payload_of(attempt)
    if added := list(filter(_is_added, attempt.spawned.values())):
        payload.added = [*(payload.added or ()), *planner_of(attempt).set_aside(added)]
    own, payload.halts = request_chain.read(signature.options.get("chain"), payload.following)
    payload.own_steps = _dumps(attempt, own, "the steps added to request.chain") if own else None
    arguments = [list(signature.args), signature.kwargs]
    try:
        payload.arguments = _dumps(attempt, arguments, "the arguments of the retry")
    except ValueTooLargeError:
        # A chord's list has no limit, as long as it stays where it is.
        if arguments != [list(request.args), request.kwargs]:
            raise
        return payload.dump(), False
    return payload.dump(), True


def changed_options(attempt: Attempt, given: Mapping[str, Any]) -> dict[str, Any]:
    """Celery copies the request's options into a retry's, so only what differs is the task's."""
    request = attempt.task.request
    before = messages.celery_options(attempt.session.world.definitions, attempt.node)
    priority = (request.delivery_info or {}).get("priority")
    copied = request.as_execution_options() | {"priority": priority}
    changed = {k: given.get(k) for k in _RETRY_OPTIONS if given.get(k) != copied[k]}
    if headers := {k: v for k, v in (given.get("headers") or {}).items() if v != request.get(k)}:
        changed["headers"] = (before.get("headers") or {}) | headers
    if (expires := given.get("expires")) != request.expires:
        if isinstance(expires, int | float):
            # Stored seconds would count from the first attempt.
            expires = datetime.fromtimestamp(attempt.now + expires, UTC).isoformat()
        changed["expires"] = expires
    return planning.celery_options(attempt.registry, attempt.node.task, changed)


def complete(attempt: Attempt, outcome: OutcomeT) -> OutcomeT:
    """Adds all that the task has sent to its outcome."""
    use = attempt.celery
    if not (use.linked or use.planner):
        return outcome
    planner = planner_of(attempt)
    with planning.bounded():
        links = planner.root(use.linked, "link") if use.linked else None
    use.linked = []
    return with_fields(outcome, links=links or outcome.links, pieces=planner.pieces())


def _dumps(attempt: Attempt, value: object, what: str) -> str:
    registry, node = attempt.registry, attempt.node
    options = messages.celery_options(attempt.session.world.definitions, node)
    serializer = planning.serializer_of(registry, node.task, options)
    return serializing.dumps(value, serializer, registry.settings.max_value_size, what)


def planner_of(attempt: Attempt) -> Planner:
    """In a canvas, what a task sends has the node options of the canvas."""
    if attempt.celery.planner is None:
        node = attempt.node
        own = node.options if node.role or node.is_detached else None
        for_one = "celery_options", "delay", "not_before"
        options = {name: value for name, value in (own or {}).items() if name not in for_one}
        attempt.celery.planner = Planner(attempt.registry, options, paged=True)
    return attempt.celery.planner


def _record(attempt: Attempt, send: Callable[[], Any]) -> tuple[list[Steps], Any]:
    recorder = Recorder(attempt.registry.app)
    with planning.bounded():
        value = recorder.run(send)
    return recorder.calls, value
