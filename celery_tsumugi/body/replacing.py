"""Runs ``Task.replace`` for a node's task.

Celery's own method prepares and sends the replacement, and the recorder notes that. It becomes the
node's child, and whatever else the task's ``on_replace`` sends becomes a link.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from celery import Signature, Task, group, uuid
from celery.exceptions import Ignore
from celery.utils.functional import maybe_list

from celery_tsumugi.body import request_chain
from celery_tsumugi.body.attempt import Attempt
from celery_tsumugi.body.canvas import payload_of, planner_of
from celery_tsumugi.definition.canvas import planning
from celery_tsumugi.definition.canvas.recorder import Group, Recorder, Send, Steps, end_of
from celery_tsumugi.definition.canvas.serializing import Payload
from celery_tsumugi.errors import NonRecoverableError
from celery_tsumugi.model.canvas import REPLACEMENT

_ADDED_AND_REPLACED = (
    "the task has added steps to self.request.chain, and then called self.replace(). "
    "In a run, make them part of the replacement."
)
_BURIED = (
    "the task's on_replace has put the replacement in a group, and chained that to other steps. "
    "In a run, chain them to the replacement itself."
)


def replace(attempt: Attempt, original: Callable[[Signature], Any], sig: Signature) -> Any:
    """Celery gives the replacement the task's id and links. The run gives it the task's place."""
    request, use, payload = attempt.task.request, attempt.celery, payload_of(attempt)
    if request_chain.read(request.chain, payload.following)[0]:
        raise NonRecoverableError(_ADDED_AND_REPLACED)
    _end_with_a_task(attempt, sig)
    later, request.chain, group_id = request.chain, None, request.group
    if is_joined := bool(later and _kind(sig)):
        # Celery would join this canvas to the rest of the chain, and so drop the group.
        request.group = None
    ignored: list[Ignore] = []

    def send() -> Any:
        try:
            return original(sig)
        except Ignore as error:
            ignored.append(error)

    recorder = Recorder(attempt.registry.app, request.id if _has_hook(attempt.task) else None)
    try:
        with planning.bounded():
            value = recorder.run(send)
    finally:
        request.chain, request.group = later, group_id
    calls = list(_side_by_side(recorder))
    # There is one already if the body has caught the `Ignore` of an earlier call.
    candidates = () if use.replacement else calls
    own = next((steps for steps in candidates if _takes_over(recorder, steps, request.id)), None)
    if own:
        _mend_end(own, payload, is_joined=is_joined)
        with planning.bounded():
            job = planner_of(attempt).chain(own, payload.following if later else 0)
        use.replacement = job._replace(key=REPLACEMENT)
    elif recorder.replacements_end and not use.replacement:
        raise NonRecoverableError(_BURIED)
    # The task's `on_replace` has sent these besides.
    use.linked += (steps for steps in calls if steps is not own)
    if ignored:
        raise ignored[0]
    return value


def _has_hook(task: Task) -> bool:
    """A patch on `Task` itself counts too, also if it has taken the name of Celery's method."""
    hook = task.on_replace
    return hasattr(hook, "__wrapped__") or getattr(hook, "__module__", None) != Task.__module__


def _side_by_side(recorder: Recorder) -> Iterator[Steps]:
    """Gives the calls. An `on_replace` may have put the replacement in a group with others."""
    for steps in recorder.calls:
        match steps:
            case [Group(members)] if any(map(recorder.ends_replacement, members)):
                yield from members
            case _:
                yield steps


def _takes_over(recorder: Recorder, steps: Steps, task_id: str) -> bool:
    """An `on_replace` may send another signature under the task's id."""
    last = end_of(steps, -1)
    return recorder.ends_replacement(steps) or bool(last and last.options["task_id"] == task_id)


def _mend_end(steps: Steps, payload: Payload, *, is_joined: bool) -> None:
    last = end_of(steps, -1)
    if last and last is steps[-1]:
        last.children = payload.children or []
    if is_joined:
        _regroup(steps[-1])
    if last and (links := maybe_list(last.options.get("link"))):
        # Before 5.7, Celery gives a chain's links to its last task twice.
        last.options["link"] = [each for n, each in enumerate(links) if each not in links[:n]]


def _regroup(end: Send | Group) -> None:
    """Celery gives a header's group to the end of its body. With steps after it, this is no end."""
    if isinstance(end, Send):
        end.options.pop("group_id", None)
        return
    group_id = uuid()
    for member in end.members:
        if last := end_of(member, -1):
            last.options["group_id"] = group_id


def _end_with_a_task(attempt: Attempt, sig: Signature) -> None:
    """Adds a step to a replacement that ends in a group, or the task's id would get no result.

    Celery does so only for a bare group, and since 5.7 for one that ends a chain.
    """
    _drop_empty_ends(sig)
    *outer, end = _way_to_end(sig)
    if not (outer and _kind(end) == "group"):
        return
    step = attempt.registry.app.tasks["celery.accumulate"].s(index=0)
    chains = [each for each in outer if _kind(each) == "chain"]
    if not chains:
        outer[-1].body = end | step
        return
    # A chain's `|` would hide the step in a chord, which an `on_replace` cannot append to.
    # But since 5.7, Celery would skip an empty group that has a step after it.
    *steps, last = chains[0].tasks
    chains[0].tasks = [*steps, last | step] if _is_empty_group(last) else [*steps, last, step]


def _drop_empty_ends(sig: Signature) -> None:
    """Since 5.7, an empty group is no step of a chain, unless it ends the replacement itself."""
    for inner in islice(_way_to_end(sig), 1, None):
        steps = inner["kwargs"]["tasks"] if _kind(inner) == "chain" else []
        if len(steps) > 1 and _is_empty_group(steps[-1]):
            # The walk goes on into the step that is now the last.
            inner["kwargs"]["tasks"] = steps[:-1]


def _way_to_end(sig: Any) -> Iterator[Any]:
    """Yields the signature, then its body or its last step, then the same of that, and so on."""
    yield sig
    if _kind(sig) == "chord" and (body := sig["kwargs"].get("body")) is not None:
        yield from _way_to_end(body)
    elif _kind(sig) == "chain" and (steps := sig["kwargs"]["tasks"]):
        yield from _way_to_end(steps[-1])


def _kind(sig: Any) -> Any:
    """A part of a canvas may be a plain dict."""
    return sig.get("subtask_type")


def _is_empty_group(sig: Any) -> bool:
    return isinstance(sig, group) and not sig.tasks
