"""Says who is acting, and logs each change that a caller makes with that name."""

import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from celery_tsumugi.blocks import contextmanager
from celery_tsumugi.definition.runnable import refusing
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.runs import actions
from celery_tsumugi.engine.runs.actions import Action
from celery_tsumugi.errors import InvalidInputError
from celery_tsumugi.model.names import check_text
from celery_tsumugi.runtime import Runtime

T = TypeVar("T")

logger = logging.getLogger("celery_tsumugi.actions")

_actor: ContextVar[str | None] = ContextVar("tsumugi_actor", default=None)
_is_one_of_many = ContextVar("tsumugi_one_of_many", default=False)
# Programs do these all day, so they count only if someone is named.
_ROUTINE = frozenset({"start", "send", "post", "upsert_schedule", "run_schedule"})


@contextmanager
def acting_as(name: str) -> Iterator[None]:
    """Whatever this thread or asyncio task changes within the block is logged under the name."""
    with refusing(InvalidInputError):
        token = _actor.set(check_text(name, "the name of who acts"))
    try:
        yield
    finally:
        _actor.reset(token)


@contextmanager
def one_of_many() -> Iterator[None]:
    """Keeps what is done to each of many runs from pushing all else out of the ring."""
    token = _is_one_of_many.set(True)
    try:
        yield
    finally:
        _is_one_of_many.reset(token)


def action(name: str, subject: str, /, **details: Any) -> Action:
    """Details that are None or False are left out."""
    given = {key: v for key, v in details.items() if v is not None and v is not False}
    return Action(name, subject, _actor.get(), given)


def note_in_run(draft: Draft, action: Action) -> None:
    if _counts(action):
        actions.note_in_run(draft, action)


def note_in_ring(draft: Draft, action: Action) -> None:
    """The ring outlasts all runs, so it gets only what has a name to answer for it."""
    if action.by and not _is_one_of_many.get():
        actions.note_in_ring(draft, action)


def log(action: Action) -> None:
    if _counts(action):
        who = repr(action.by) if action.by else "an unnamed caller"
        logger.info("%s of %r by %s %r", action.name, action.subject, who, dict(action.details))


def change(runtime: Runtime, action: Action, rule: Callable[[Draft], T]) -> T:
    """Commits what belongs to no run. A rule that gives False has changed nothing."""

    def noted(draft: Draft) -> T:
        if (value := rule(draft)) is not False:
            note_in_ring(draft, action)
        return value

    if (value := runtime.change(noted)) is not False:
        log(action)
    return value


def _counts(action: Action) -> bool:
    return action.by is not None or action.name not in _ROUTINE
