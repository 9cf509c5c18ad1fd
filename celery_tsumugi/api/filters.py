"""The filters of a list of runs: checks them, and tells whether a run matches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypedDict

from celery_tsumugi.api import error_types, waits
from celery_tsumugi.definition.runnable import Runnable, refusing
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.runs import tags
from celery_tsumugi.errors import InvalidInputError
from celery_tsumugi.model import keys
from celery_tsumugi.model.names import (
    check_flag,
    check_text,
    check_time,
    suggestion,
    within_calendar,
)
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.model.states import NodeState, RunState
from celery_tsumugi.model.tags import check_tags
from celery_tsumugi.model.transaction import Size

# Beyond this size, one index is as good as another.
_LARGE = 2000


class RunFilters(TypedDict, total=False):
    flow: str | Runnable[Any, Any] | None
    state: RunState | str | None
    group: str | int | None
    tags: Mapping[str, object] | None
    since: datetime | None
    until: datetime | None
    error_type: str | None
    waiting: bool | None
    stalled: bool | None
    search: str | None


@dataclass(frozen=True)
class Filters:
    flow: str | None = None
    state: RunState | None = None
    group: str | None = None
    tags: Mapping[str, str] | None = None
    since: float = -math.inf
    until: float = math.inf
    error_type: str | None = None
    waiting: bool | None = None
    stalled: bool | None = None
    # `admits` leaves it to `finding`.
    search: str = ""
    # The states that match while no `state` is given.
    default_states: frozenset[RunState] = frozenset(RunState)

    @classmethod
    def check(cls, given: Mapping[str, Any]) -> "Filters":
        checks: dict[str, Any] = {
            "flow": lambda flow, what: check_text(getattr(flow, "name", flow), what),
            "state": _check_state,
            "group": check_text,
            "tags": _check_tags,
            "since": check_time,
            "until": check_time,
            "error_type": check_text,
            "waiting": check_flag,
            "stalled": check_flag,
            "search": lambda text, what: "" if text == "" else check_text(text, what).strip(),
        }
        with refusing(InvalidInputError):
            for name in given.keys() - checks.keys():
                raise ValueError(f"unknown filter {name!r}{suggestion(name, checks)}")
            return cls(**{n: checks[n](v, n) for n, v in given.items() if v is not None})

    @property
    def states(self) -> list[RunState]:
        states = set(self.default_states) if self.state is None else {self.state}
        if self.error_type is not None:
            states &= {RunState.FAILED}
        if self.waiting is not None:
            states &= {RunState.RUNNING, RunState.SCHEDULED} if self.waiting else {RunState.RUNNING}
        return sorted(states)

    @property
    def described(self) -> dict[str, Any]:
        """For the log of actions."""
        times = {"since": self.since, "until": self.until}
        given = {name: value for name, value in vars(self).items() if value not in (None, "")}
        del given["default_states"]
        given |= {
            n: within_calendar(t).isoformat() if math.isfinite(t) else None
            for n, t in times.items()
        }
        return {"filters": {name: value for name, value in given.items() if value is not None}}

    def indexes(self, draft: Draft) -> list[str]:
        """Gives the fewest runs that are sure to hold all that match."""
        is_any = len(self.states) == len(RunState)
        choices = [[keys.tag_index(*tag)] for tag in (self.tags or {}).items()]
        choices += [] if self.group is None else [[keys.group_index(self.group)]]
        if self.flow or not is_any or not choices:
            choices.append([keys.index(self.flow, s) for s in ([None] if is_any else self.states)])
        if len(choices) == 1:
            return choices[0]
        draft.data.need(Size(key, 0, _LARGE) for choice in choices for key in choice)
        return min(choices, key=lambda c: sum(draft.data.peek(Size(key, 0, _LARGE)) for key in c))

    def admits(self, draft: Draft, run: RunRecord) -> bool:
        stalled = keys.count(run.id, NodeState.STALLED)
        return (
            self.flow in (None, run.flow)
            and self.group in (None, run.group)
            and run.state in self.states
            # A datetime has no finer digits.
            and self.since <= round(run.created_at, 6) < self.until
            and (self.error_type is None or error_types.matches(draft, run, self.error_type))
            and (not self.tags or self.tags.items() <= tags.peek(draft, run).items())
            and (self.waiting is None or self.waiting == waits.is_waiting(draft, run))
            and (
                self.stalled is None
                or self.stalled == bool(draft.counters.value(stalled, exact=False))
            )
        )


def _check_state(state: Any, what: str) -> RunState:
    if state not in list(RunState):
        hint = suggestion(str(state).upper(), map(str, RunState))
        raise ValueError(f"unknown {what} {state!r}{hint}")
    return RunState(state)


def _check_tags(given: Any, what: str) -> dict[str, str]:
    # Leaving it out would match more runs than the caller means to act on.
    if len(checked := check_tags(given, what)) < len(given):
        raise ValueError("a tag to filter by cannot be None")
    return checked
