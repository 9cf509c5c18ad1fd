"""DAG flows and durable workflows for Celery."""

from celery_tsumugi import signals
from celery_tsumugi.api.flow import Flow, Workflow
from celery_tsumugi.api.run import Run
from celery_tsumugi.api.status import (
    AttemptStatus,
    LimitStatus,
    LogLine,
    NodeStatus,
    RunStatus,
    ScheduleStatus,
    StepStatus,
    WorkerStatus,
)
from celery_tsumugi.api.tsumugi import Tsumugi
from celery_tsumugi.definition.builder import FlowBuilder
from celery_tsumugi.definition.deps import Deps, Node
from celery_tsumugi.errors import (
    AttemptTimeoutError,
    ConfigurationError,
    DependencyError,
    EventTimeoutError,
    FlowDefinitionError,
    FlowNotFoundError,
    InvalidInputError,
    InvalidStateError,
    NodeNotFoundError,
    NonRecoverableError,
    NotFoundError,
    NotInRunError,
    ResultExpiredError,
    RunAlreadyExistsError,
    RunCancelledError,
    RunFailedError,
    RunNotFoundError,
    StepFailedError,
    StoreFormatError,
    StoreUnavailableError,
    TsumugiError,
    UnstorableValueError,
    ValueTooLargeError,
)
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.options import Backoff, Rate
from celery_tsumugi.model.shape import Kind, NodeShape
from celery_tsumugi.model.states import NodeState, RunState
from celery_tsumugi.model.values import FanOut
from celery_tsumugi.worker.context import Context, context
from celery_tsumugi.worker.steps import Step

__version__ = "0.1.0"

__all__ = [
    "Args",
    "AttemptStatus",
    "AttemptTimeoutError",
    "Backoff",
    "ConfigurationError",
    "Context",
    "DependencyError",
    "Deps",
    "EventTimeoutError",
    "FanOut",
    "Flow",
    "FlowBuilder",
    "FlowDefinitionError",
    "FlowNotFoundError",
    "InvalidInputError",
    "InvalidStateError",
    "Kind",
    "LimitStatus",
    "LogLine",
    "Node",
    "NodeNotFoundError",
    "NodeShape",
    "NodeState",
    "NodeStatus",
    "NonRecoverableError",
    "NotFoundError",
    "NotInRunError",
    "Rate",
    "ResultExpiredError",
    "Run",
    "RunAlreadyExistsError",
    "RunCancelledError",
    "RunFailedError",
    "RunNotFoundError",
    "RunState",
    "RunStatus",
    "ScheduleStatus",
    "Step",
    "StepFailedError",
    "StepStatus",
    "StoreFormatError",
    "StoreUnavailableError",
    "Tsumugi",
    "TsumugiError",
    "UnstorableValueError",
    "ValueTooLargeError",
    "WorkerStatus",
    "Workflow",
    "context",
    "signals",
]
