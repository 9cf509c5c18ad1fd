"""Finds out what Celery would send for a canvas, and sends nothing.

We do not repeat Celery's rules for flattening, ids, options and errbacks. We call the signature's
own ``apply_async``, and note each task in place of sending it. What a worker would send later, the
rest of a chain or a chord's body, is applied at once, with a stand-in for the result. The patches
in `compat.wrap_canvas` do nothing unless this context is recording.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from celery import Celery, Signature, chain, chord, chunks, group, uuid
from celery.canvas import maybe_signature
from celery.result import AsyncResult, GroupResult
from celery.utils.functional import maybe_list

from celery_tsumugi import compat

Apply = Callable[..., Any]

# Stands for the value of the step before.
_PREVIOUS = object()
_FOR_THE_END = "link", "link_error", "chord", "group_id", "group_index"
_IDS = "task_id", "group_id", "root_id", "parent_id"
# `Task.replace` sets this option.
_REPLACES = "replaced_task_nesting"
_current: ContextVar["Recorder | None"] = ContextVar("tsumugi_recorder", default=None)


@dataclass(slots=True)
class Send:
    """One call of a task's ``apply_async``."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]
    takes_previous: bool
    # Celery would give it a `request.chain`, even if that is empty.
    is_step: bool = False
    # The result ids of the next step, as tuples.
    children: list[Any] = field(default_factory=list)
    # For the first task of a body: the body's id and errbacks, for when its header fails.
    header_error: tuple[str, list[Any]] | None = None


@dataclass(slots=True)
class Group:
    members: list["Steps"]


# A chain. A chord is a group with a step after it.
Steps = list[Send | Group]


def is_recording() -> bool:
    return _current.get() is not None


def sends_in(steps: Steps) -> Iterator[Send]:
    for step in steps:
        if isinstance(step, Send):
            yield step
        else:
            for member in step.members:
                yield from sends_in(member)


def end_of(steps: Steps, position: int) -> Send | None:
    """Finds the first task of a chain with 0, and the last with -1."""
    step = steps[position] if steps else None
    if isinstance(step, Group):
        return end_of(step.members[position], position) if step.members else None
    return step


class Recorder:
    def __init__(self, app: Celery, replaced_id: str | None = None) -> None:
        """``replaced_id`` is that of a task whose ``on_replace`` may append to its replacement."""
        self.app, self._replaced_id = app, replaced_id
        # The steps of each call that was made from outside.
        self.calls: list[Steps] = []
        # The last step of the signature that `Task.replace` has made ready.
        self.replacements_end: Send | Group | None = None
        # The task whose worker would be sending, or None for the real caller.
        self._sender: Send | None = None
        self._trail: list[Any] = []
        self._bodies: list[Signature] = []
        self._watched: list[tuple[AsyncResult, bool]] = []

    def run(self, function: Callable[[], Any]) -> Any:
        compat.wrap_chords(self.app.backend, _current.get)
        token = _current.set(self)
        try:
            return function()
        finally:
            _current.reset(token)

    def ends_replacement(self, steps: Steps) -> bool:
        return bool(steps) and steps[-1] is self.replacements_end

    def watch(self, result: Any) -> None:
        """Has the backend deliver to the groups in this result, as it would have been told to.

        Any other result of the same id would end that delivery when it is collected.
        """
        wanted, unseen = set(), [result]
        while unseen:
            if (each := unseen.pop()) is not None and id(each) not in wanted:
                wanted.add(id(each))
                # The backend delivers by the id that is stored, which is text.
                each.id = each.id and str(each.id)
                unseen += [each.parent, *(each.results if isinstance(each, GroupResult) else ())]
        watched, self._watched = self._watched, []
        for each, _ in watched:
            if id(each) not in wanted:
                each.backend = None
        for each, weak in watched:
            if id(each) in wanted:
                each.backend.add_pending_result(each, weak=weak)

    # These are what `compat.wrap_canvas` calls.

    def apply(self, kind: str, original: Apply, sig: Any, /, *given: Any, **options: Any) -> Any:
        tail = options.pop("chain", None)
        if self._sender or _REPLACES in sig.options:
            _mend_links(sig, self.app)
        if sig.task == "celery.chunks" and (kind == "task" or _REPLACES in sig.options):
            steps, result = self._copied_chunks(sig, *given, **options)
        elif kind in ("task", "map"):
            tail = tail or sig.options.get("chain", tail)
            steps, result = self._task(sig, kind == "map", *given, **options)
            _note_step(steps, tail is not None)
        else:
            steps, result = _CONTAINERS[kind](self, original, sig, given, options)
        rest = [maybe_signature(step, app=self.app) for step in reversed(tail or ())]
        for index, step in enumerate(rest):
            if self._replaced_id and (last := self._replaced_end(steps, rest[index:])):
                # An `on_replace` has appended these. The replaced task's result is not theirs.
                links = maybe_list(last.options.get("link")) or ()
                last.options["link"] = [*links, chain(rest[index:], app=self.app)]
                break
            steps += self._next_step(step, steps)
        self.calls.append(steps)
        if steps and _REPLACES in sig.options:
            # Its parts may have the option too, but it comes here last.
            self.replacements_end = steps[-1]
        return result

    def call(self, function: Callable[[], Any]) -> Any:
        """A signature that is called runs its task. What that sends is no part of this canvas."""
        token = _current.set(None)
        try:
            return function()
        finally:
            _current.reset(token)

    def apply_chord(self, body: Signature) -> None:
        self._bodies.append(body)

    def then(self, result: AsyncResult, weak: bool) -> None:
        self._watched.append((result, weak))

    def splice(self, sig: group) -> None:
        """Celery reverses a group that is directly inside one that it freezes."""
        members = list(_spliced(sig, self.app))
        if type(sig.tasks) is list:
            # Its clones share the list, and learn their members' ids through it.
            sig.tasks[:] = members
        else:
            sig.tasks = members

    # One method for each kind of signature. Each gives the steps, and Celery's result.

    def _task(
        self, sig: Signature, is_map: bool, args: Any = None, kwargs: Any = None, **options: Any
    ) -> tuple[Steps, Any]:
        args, kwargs, options = compat.merged_call(sig, args, kwargs, options)
        if sig.task in ("celery.map", "celery.starmap"):
            kwargs["it"] = list(kwargs["it"])
        if is_map:
            options.setdefault("route_name", getattr(kwargs["task"], "name", kwargs["task"]))
        task = self.app.tasks.get(sig.task)
        if self._sender is None and task and (check := compat.argument_checker(task)):
            check(*args, **kwargs)
        options["task_id"] = options.get("task_id") or uuid()
        self._add_lineage(options)
        # Callers give UUIDs and primary keys too.
        options |= {name: str(options[name]) for name in _IDS if options.get(name)}
        takes_previous = bool(args) and args[0] is _PREVIOUS
        result = sig.AsyncResult(options["task_id"])
        result.ignored = options.get("ignore_result", task and task.ignore_result)
        if options.pop("add_to_parent", True):
            self._add_to_trail(result)
        return [Send(sig.task, args[takes_previous:], kwargs, options, takes_previous)], result

    def _chain(self, original: Apply, sig: Any, given: Any, options: Any) -> tuple[Steps, Any]:
        calls, result = self._collect(lambda: original(sig, *given, **options))
        return [step for steps in calls for step in steps], result

    def _group(self, original: Apply, sig: Any, given: Any, options: Any) -> tuple[Steps, Any]:
        adds = options.get("add_to_parent", True)
        # With no producer, it would take one from the app's pool, and so would each nested group.
        options |= {"producer": self, "add_to_parent": False}
        calls, result = self._collect(lambda: original(sig, *given, **options))
        if adds and calls:
            self._add_to_trail(result)
        return [Group([steps for steps in calls if steps])], result

    def _chord(self, original: Apply, sig: Any, given: Any, options: Any) -> tuple[Steps, Any]:
        known = len(self._bodies)
        steps, result = self._chain(original, sig, given, options)
        # With an empty header, Celery has applied the body already.
        if len(self._bodies) > known:
            body = self._bodies.pop()
            body_steps, _ = self._send_after(_last_task(steps), body, {})
            _note_header_errbacks(body, body_steps, self.app)
            steps += body_steps
        return steps, result

    def _copied_chunks(self, sig: Signature, *given: Any, **options: Any) -> tuple[Steps, Any]:
        """As a step or a member, `chunks` is a task that gives only the ids of its group.

        As a replacement it gives nothing. Here it gives their results, as it does alone.
        """
        _, kwargs, options = compat.merged_call(sig, (), {}, options)
        task_id = options.pop("task_id", None)
        own = {name: options.pop(name) for name in _FOR_THE_END if name in options}
        body = self.app.tasks["celery.accumulate"].s(index=0).set(**own)
        header = chunks(kwargs["task"], kwargs["it"], kwargs["n"], app=self.app).group()
        options["task_id"] = task_id
        return self._chain(chord.apply_async, chord(header, body, app=self.app), (), options)

    def _next_step(self, sig: Signature, steps: Steps) -> Steps:
        """Does what Celery's tracer does with the rest of a chain."""
        if (sender := _last_task(steps)) is None:
            return self._send_after(self._sender, sig, {})[0]
        lineage = {"parent_id": sender.options["task_id"], "root_id": sender.options["root_id"]}
        if self.app.conf.task_inherit_parent_priority:
            lineage["priority"] = sender.options.get("priority")
        more, trail = self._send_after(sender, sig, lineage)
        _note_step(more)
        if sender is steps[-1]:
            sender.children = trail
        return more

    def _replaced_end(self, steps: Steps, rest: Sequence[Signature]) -> Send | None:
        """Gives the last of the steps, if no later task has the id of the replaced one."""
        last, wanted = end_of(steps, -1), self._replaced_id
        has_it = last is not None and last.options["task_id"] == wanted
        # An appended step may have been given that id too.
        return last if has_it and wanted not in _ids_in(filter(_is_replacing, rest)) else None

    def _send_after(self, sender: Send | None, sig: Any, options: Any) -> tuple[Steps, list[Any]]:
        outer = self._sender, self._trail
        # Even with no task before it, the caller's arguments are not this step's.
        self._sender, self._trail = sender or Send("", (), {}, {}, False), []
        try:
            steps, _ = self._chain(type(sig).apply_async, sig, [(_PREVIOUS,)], options)
            return steps, self._trail
        finally:
            self._sender, self._trail = outer

    def _collect(self, function: Callable[[], Any]) -> tuple[list[Steps], Any]:
        outer, self.calls = self.calls, []
        try:
            return self.calls, function()
        finally:
            self.calls = outer

    def _add_lineage(self, options: dict[str, Any]) -> None:
        """Does what ``send_task`` does for a call from inside a task."""
        parent: dict[str, Any] = {}
        if self._sender:
            parent = self._sender.options
        elif task := self.app.current_worker_task:
            request = task.request
            priority = (request.delivery_info or {}).get("priority")
            parent = {"task_id": request.id, "root_id": request.root_id, "priority": priority}
        root_id = parent.get("root_id") or parent.get("task_id") or options["task_id"]
        options["root_id"] = options.get("root_id") or root_id
        options["parent_id"] = options.get("parent_id") or parent.get("task_id")
        if self.app.conf.task_inherit_parent_priority:
            options.setdefault("priority", parent.get("priority"))

    def _add_to_trail(self, result: Any) -> None:
        if self._sender:
            self._trail.append(json.loads(json.dumps(result.as_tuple(), default=str)))
        elif task := self.app.current_worker_task:
            task.add_trail(result)


_CONTAINERS = {
    "chain": Recorder._chain,
    "group": Recorder._group,
    "chord": Recorder._chord,
    "chunks": Recorder._chain,
}


def _last_task(steps: Steps) -> Send | None:
    """Unlike `end_of`, it looks past what is empty."""
    for step in reversed(steps):
        if isinstance(step, Send):
            return step
        if found := next(filter(None, map(_last_task, reversed(step.members))), None):
            return found
    return None


def _is_replacing(step: Any) -> bool:
    """Celery may join a group and the next step into a chord. Then the body has the option."""
    body = step["kwargs"].get("body") if step.get("subtask_type") == "chord" else None
    return _REPLACES in step["options"] or (body is not None and _is_replacing(body))


def _ids_in(part: Any) -> Iterator[str | None]:
    """``part`` is a signature, or a list of them."""
    if not isinstance(part, dict):
        for each in part or ():
            yield from _ids_in(each)
    elif part.get("subtask_type") in _CONTAINERS:
        yield from _ids_in([part["kwargs"].get(name) for name in ("tasks", "header", "body")])
    else:
        yield part["options"].get("task_id")


def _note_step(steps: Steps, is_step: bool = True) -> None:
    if steps and isinstance(steps[-1], Send):
        steps[-1].is_step = is_step


def _spliced(sig: group, app: Celery) -> Iterator[Signature]:
    for member in sig.tasks:
        member = member if isinstance(member, Signature) else app.signature(member)
        if isinstance(member, group):
            yield from _spliced(member, app)
        # Before 5.7, Celery cannot freeze an empty chain.
        elif member.subtask_type != "chain" or member.tasks:
            yield member


def _mend_links(sig: Signature, app: Celery) -> None:
    """Prepares a later step or a replacement, whose links would crash an older Celery."""
    if errbacks := maybe_list(sig.options.get("link_error")):
        # A clone has them as plain dicts, which before 5.4 a group cannot take.
        sig.options["link_error"] = [maybe_signature(each, app=app) for each in errbacks]
    if isinstance(sig, chord) and not (isinstance(sig.body, group) and not sig.body.tasks):
        # Before 5.7 they would go to the header, which refuses them.
        for link in maybe_list(sig.options.pop("link", None)) or ():
            sig.link(maybe_signature(link, app=app))


def _note_header_errbacks(body: Signature, steps: Steps, app: Celery) -> None:
    """They fire once for the body, or once for each member of a body that is a group."""
    parts = [(body, steps)]
    shared: list[Any] = []
    if isinstance(body, group) and isinstance(steps[0], Group):
        parts = list(zip(_spliced(body, app), steps[0].members, strict=False))
        shared = maybe_list(body.options.get("link_error")) or []
    for sig, part in parts:
        errbacks: list[Any] = []
        for errback in (*_errbacks_of(sig), *shared):
            errbacks += [] if errback in errbacks else [errback]
        first, last = end_of(part, 0), end_of(part, -1)
        if errbacks and first and last:
            first.header_error = last.options["task_id"], errbacks


def _errbacks_of(sig: Signature) -> Iterator[Any]:
    yield from maybe_list(sig.options.get("link_error")) or ()
    if isinstance(sig, chord) and sig.body is not None:
        yield from _errbacks_of(sig.body)
    elif isinstance(sig, group):
        for member in sig.tasks:
            yield from _errbacks_of(member)


def install() -> None:
    compat.wrap_canvas(_current.get)
