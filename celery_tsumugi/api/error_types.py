"""Names the type of a failed run's error, and tells which other names stand for it.

An error that no task has raised is stored with no type, so its message must tell. Users know it by
several names: ours, the word for its attempt or its state, and the exception that Celery raises.
"""

import json
import re
from collections.abc import Iterable

from celery_tsumugi.broker import backend_states
from celery_tsumugi.engine.canvas import failures
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import deadlines
from celery_tsumugi.engine.runs import lifecycle
from celery_tsumugi.model.messages import EXPIRED, REVOKED
from celery_tsumugi.model.records import CANCELLED, RunRecord
from celery_tsumugi.model.shape import MAIN
from celery_tsumugi.model.states import RunState

# Only the message of a stalled node says this.
_NOT_RUN_AGAIN = "It is not run again, because"
_CAUSE_OF_LOSS = re.compile(r"its worker process was lost \((\w+)")
# A parent adds to the end of its child's message.
_BEGINNINGS = {
    lifecycle.DEADLINE: "deadline",
    deadlines.EXCEEDED: "deadline",
    EXPIRED: "expired",
    REVOKED: "revoked",
    CANCELLED: "cancelled",
}
# Not `timeout`, which is a class of several libraries.
_TIMED_OUT = ("timed out",)
_OTHER_NAMES = {
    "worker lost": ("WorkerLostError", "lost", "stalled"),
    # Celery's state for it is REVOKED, but a resume of the revoked runs must not take these too.
    "expired": ("TaskRevokedError",),
    "revoked": ("TaskRevokedError", "cancelled"),
    "AttemptTimeoutError": _TIMED_OUT,
    "EventTimeoutError": _TIMED_OUT,
    "TimeLimitExceeded": _TIMED_OUT,
    "SoftTimeLimitExceeded": _TIMED_OUT,
}
# A canvas may raise these whatever its error's type. Only they cost further reads.
_IN_BACKEND = "ChordError", "TaskRevokedError", "TsumugiError"


def of_run(run: RunRecord) -> str | None:
    if run.state is not RunState.FAILED or run.error is None:
        return None
    if run.error.type:
        return run.error.type
    message = run.error.message
    if _NOT_RUN_AGAIN in message:
        return "worker lost"
    return next((kind for text, kind in _BEGINNINGS.items() if message.startswith(text)), "other")


def matches(draft: Draft, run: RunRecord, given: str) -> bool:
    if (kind := of_run(run)) is None or run.error is None:
        return False
    # A traceback shows a class with its module, which is not stored.
    name = given.rpartition(".")[2]
    names = [kind, *_OTHER_NAMES.get(kind, ())]
    if name != given:
        # It is a class, whose name may look like one of our words.
        names = [each for each in names if each == run.error.type or not each.islower()]
    if _is_among(given, [kind]) or _is_among(name, names):
        return True
    if (cause := _CAUSE_OF_LOSS.match(run.error.message)) and _is_among(name, [cause[1]]):
        return True
    return _is_among(name, _IN_BACKEND) and _is_among(name, _in_backend(draft, run))


def _is_among(name: str, names: Iterable[str]) -> bool:
    return _folded(name) in map(_folded, names)


def _folded(name: str) -> str:
    return name.casefold().replace("_", " ")


def _in_backend(draft: Draft, run: RunRecord) -> list[str]:
    """The exceptions that Celery's result backend has for the canvas that has failed the run."""
    node_id = run.error_node if run.shape.is_flow else MAIN
    node = draft.records.peek(run, node_id) if node_id and run.shape.has_canvas else None
    if not (node and (blame := node.blame)):
        return []
    cause = failures.cause_of(draft, run.id, blame)
    own = json.loads(cause.exception or backend_states.exception_for(cause, blame))["exc_type"]
    return [own, "ChordError"] if blame.members else [own]
