"""The bodies of requests and replies.

Requests are validated with these models. Those of replies serve only the OpenAPI document, and
take their fields from the statuses that the routes return.
"""

from datetime import datetime
from typing import Annotated, Any, Literal, get_type_hints
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    Field,
    StrictBool,
    StrictInt,
    ValidationInfo,
    create_model,
    field_validator,
)

import celery_tsumugi
from celery_tsumugi import (
    AttemptStatus,
    Kind,
    NodeStatus,
    RunState,
    RunStatus,
    ScheduleStatus,
    StepStatus,
)
from django_tsumugi.web import MAX_SECONDS, MAX_TAG_VALUE, MAX_TAGS, TAG_NAME

ID = "^[A-Za-z0-9_-]{1,128}$"


def _is_a_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError("unknown time zone; use a name like 'Europe/Paris'") from None
    return name


def _as_text(value: object) -> object:
    return str(value) if type(value) is int else value


# The library checks these too, but its refusals name no field.
_OR_NUMBER = BeforeValidator(_as_text, json_schema_input_type=str | int)
Id = Annotated[str, Field(pattern=ID), _OR_NUMBER]
Text = Annotated[str, Field(min_length=1, max_length=1024), _OR_NUMBER]
Priority = Annotated[StrictInt, Field(ge=0, le=2**21 - 1)]
Seconds = Annotated[float, Field(ge=0, le=MAX_SECONDS, allow_inf_nan=False)]
Tags = Annotated[
    dict[
        Annotated[str, Field(pattern=f"^{TAG_NAME}$")],
        Annotated[str, Field(max_length=MAX_TAG_VALUE), _OR_NUMBER],
    ],
    Field(max_length=MAX_TAGS),
]


class Request(BaseModel, extra="forbid"):
    pass


class Start(Request):
    flow: str = Field(description="The name of a declared flow or workflow.")
    input: Any = None
    id: Id | None = Field(None, description="The run's id is `<flow>:<id>`.")
    group: Text | None = None
    priority: Priority | None = None
    deadline: Annotated[Seconds, Field(gt=0)] | None = Field(None, description="Seconds.")
    delay: Seconds | None = Field(None, description="Seconds.")
    at: AwareDatetime | None = None
    tags: Tags | None = None
    if_exists: Literal["return", "raise"] = "return"


class NewSchedule(Request):
    cron: str = Field(description="Such as `30 7 * * 1`, `@daily` or `@every 90s`.")
    input: Any = None
    tz: Annotated[str, AfterValidator(_is_a_zone)] | None = Field(
        None, description="The Celery app's if null."
    )
    group: Text | None = None
    priority: Priority | None = None
    skip_if_running: StrictBool = True


class RunSchedule(Request):
    suffix: Id | None = Field(
        None, description="Ends the run's id. While that run is kept, a repeat starts nothing."
    )


class Change(Request):
    if_revision: str | None = Field(
        default=None, description="The run's `revision` as you saw it. If it has changed, 409."
    )


class Stopping(Request):
    grace: Seconds | None = Field(
        default=None, description="Seconds until running nodes are given up."
    )
    terminate: bool = Field(
        default=False, description="Kill the running tasks now. It takes no grace."
    )

    @field_validator("terminate")
    @classmethod
    def _has_no_grace(cls, terminate: bool, info: ValidationInfo) -> bool:
        if terminate and info.data.get("grace") is not None:
            raise ValueError("it leaves running tasks no time, so give it without a grace")
        return terminate


class Cancel(Stopping, Change):
    pass


class Repair(Request):
    from_node: str | None = None
    complete: dict[str, Any] | None = Field(
        default=None, description="By id, the results of failed nodes whose work did happen."
    )
    input: Any = Field(default=None, description="If it is present, even as null, the new input.")


class Resume(Repair, Change):
    pass


class Backfill(Request):
    start: AwareDatetime
    end: AwareDatetime
    cursor: str | None = Field(
        None, pattern="^[0-9]{1,12}$", description="The `next` of the piece before."
    )


class Filters(BaseModel):
    search: Text | None = Field(
        None, description="A tag's value, a task id, or part of a run's id."
    )
    flow: Text | None = None
    state: RunState | None = None
    group: Text | None = None
    tag: list[str] = Field([], description="Each as `name=value`.")
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    error_type: Text | None = None
    waiting: bool | None = None
    stalled: bool | None = None


class Piece(Filters, extra="forbid"):
    as_of: AwareDatetime | None = None
    cursor: str | None = Field(None, description="The `next` of the piece before.")


class CountPiece(Piece):
    action: Literal["cancel", "resume", "delete"] | None = Field(
        None, description="Count only the runs that this action would take."
    )


class ActionPiece(Piece):
    as_of: AwareDatetime = Field(
        description="From `bulk/count`. Runs changed since are left alone."
    )


class CancelPiece(Stopping, ActionPiece):
    pass


class ResumePiece(ActionPiece):
    from_node: str | None = None


class Event(Change):
    value: Any = None


class Message(Change):
    value: Any = None
    id: Text | None = Field(default=None, description="A second message with this id is dropped.")


class Posted(BaseModel):
    posted: bool = Field(description="False if the run has had a message with this id before.")


class Deleted(BaseModel):
    deleted: bool


class Backfilled(BaseModel):
    started: list[str]
    next: str | None = Field(description="The `cursor` of the next piece, or null at the end.")


class Problem(BaseModel):
    field: str
    message: str


class Error(BaseModel):
    detail: str
    problems: list[Problem]


class DeclaredNode(BaseModel):
    id: str
    kind: Kind
    task: str | None
    after: list[str]
    trigger: str


class Flow(BaseModel):
    name: str
    kind: Literal["flow", "workflow"]
    input_schema: dict[str, Any]
    nodes: list[DeclaredNode]


class Started(BaseModel):
    """No more than this, since who may start a run need not be allowed to view one."""

    id: str
    state: RunState | None = Field(description="Null if the run has ended and is no longer kept.")
    created: bool


class LogLine(BaseModel):
    at: datetime
    attempt: int
    text: str


def _reply(name: str, status: type, **overrides: Any) -> Any:
    fields: dict[str, Any] = get_type_hints(status) | overrides
    return create_model(name, **fields)


Action = _reply("Action", celery_tsumugi.ActionStatus)
Awaited = _reply("Awaited", celery_tsumugi.Awaited)
PlannedNode = _reply("PlannedNode", celery_tsumugi.PlannedNode)
Count = _reply("Count", celery_tsumugi.RunCount, as_of=datetime)
Progress = _reply("Progress", celery_tsumugi.Progress)
Run = _reply(
    "Run",
    RunStatus,
    actions=list[Action],  # type: ignore[valid-type]
    input=(Any, Field(description="Filled only by `GET runs/<id>`, like `result`.")),
    revision=(str, Field(description="Send it as `if_revision` to act only on the run as it is.")),
)
Schedule = _reply("Schedule", ScheduleStatus)
Attempt = _reply("Attempt", AttemptStatus)
Step = _reply("Step", StepStatus)
Node = _reply(
    "Node",
    NodeStatus,
    history=list[Attempt],  # type: ignore[valid-type]
    logs=list[LogLine],
    steps=list[Step],  # type: ignore[valid-type]
)


class Runs(BaseModel):
    runs: list[Run]  # type: ignore[valid-type]
    next: str | None = Field(description="The `before` of the next page; null at the end.")
    scanned: int = Field(description="How many runs were looked at.")
    scanned_to: datetime | None = Field(
        description="If the scan met its bound, how far back it got."
    )
    partly_scanned: list[str] = Field(description="Runs too large to be searched for a task id.")


class Overview(BaseModel):
    flows: list[celery_tsumugi.FlowSummary]
    findings: list[celery_tsumugi.Finding]


class Nodes(BaseModel):
    nodes: list[Node]  # type: ignore[valid-type]
    next: str | None = Field(description="The `after` of the next page; null at the end.")
