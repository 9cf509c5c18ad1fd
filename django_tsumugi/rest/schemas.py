"""The bodies of requests and replies, for validation and for the OpenAPI document."""

from datetime import datetime
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, Field, StrictInt

from celery_tsumugi import Kind, NodeState, RunState


class Request(BaseModel, extra="forbid"):
    pass


class Start(Request):
    flow: str = Field(description="The name of a declared flow or workflow.")
    input: Any = None
    id: str | StrictInt | None = Field(None, description="The run's id is `<flow>:<id>`.")
    group: str | StrictInt | None = None
    priority: StrictInt | None = None
    deadline: float | None = Field(None, description="Seconds.")
    delay: float | None = Field(None, description="Seconds.")
    at: AwareDatetime | None = None
    if_exists: Literal["return", "raise"] = "return"


class RunSchedule(Request):
    suffix: str | StrictInt | None = Field(
        None, description="Ends the run's id. While that run is kept, a repeat starts nothing."
    )


class Change(Request):
    if_revision: str | None = Field(
        default=None, description="The run's `revision` as you saw it. If it has changed, 409."
    )


class Cancel(Change):
    grace: float | None = Field(
        default=None, description="Seconds until running nodes are given up."
    )


class Resume(Change):
    from_node: str | None = None


class Event(Change):
    value: Any = None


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


class Run(BaseModel):
    id: str
    flow: str
    state: RunState
    input: Any = Field(description="Filled only by `GET runs/<id>`, like `result`.")
    result: Any
    error: str | None
    error_node: str | None
    counts: dict[NodeState, int]
    failed_children: int
    parent_id: str | None
    group: str | None
    waiting_for: str | None
    resumes: int
    revision: str = Field(description="Send it as `if_revision` to act only on the run as it is.")
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    scheduled_for: datetime | None


class Started(BaseModel):
    """No more than this, since who may start a run need not be allowed to view one."""

    id: str
    state: RunState | None = Field(description="Null if the run has ended and is no longer kept.")
    created: bool


class Runs(BaseModel):
    runs: list[Run]
    next: str | None = Field(description="The `before` of the next page; null at the end.")


class Attempt(BaseModel):
    number: int
    outcome: str
    worker: str | None
    error: str | None
    started_at: datetime
    finished_at: datetime | None


class LogLine(BaseModel):
    at: datetime
    attempt: int
    text: str


class Step(BaseModel):
    name: str
    state: str
    result: Any
    error: str | None
    at: datetime | None


class Node(BaseModel):
    id: str
    kind: Kind
    task: str | None
    state: NodeState
    parent: str | None
    payload: dict[str, Any] | None
    result: Any
    error: str | None
    waiting_for: str | None
    queue: str | None
    attempts: int
    history: list[Attempt]
    logs: list[LogLine]
    progress: Any
    steps: list[Step]
    child_run_id: str | None
    children: int
    open_children: int
    failed_children: int
    created_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None


class Nodes(BaseModel):
    nodes: list[Node]
    next: str | None = Field(description="The `after` of the next page; null at the end.")


class Schedule(BaseModel):
    id: str
    flow: str
    cron: str
    tz: str
    input: Any
    group: str
    next_run_at: datetime | None
    last_fired_at: datetime | None
    last_run_id: str | None
    skipped: int
