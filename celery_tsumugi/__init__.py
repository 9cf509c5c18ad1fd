"""DAG flows and durable workflows for Celery."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from celery_tsumugi import signals
    from celery_tsumugi.api.acting import acting_as
    from celery_tsumugi.api.filters import RunFilters
    from celery_tsumugi.api.flow import Flow, Workflow
    from celery_tsumugi.api.run import Run
    from celery_tsumugi.api.selection import Selection
    from celery_tsumugi.api.status import (
        ActionStatus,
        AttemptStatus,
        Awaited,
        Box,
        EarlierInput,
        ErrorCount,
        Finding,
        FlowSummary,
        LimitStatus,
        LogLine,
        NodeStatus,
        PlannedNode,
        Progress,
        RunCount,
        RunPage,
        RunStatus,
        ScheduleStatus,
        StepStatus,
        StoreStatus,
        WorkerStatus,
    )
    from celery_tsumugi.api.tsumugi import Tsumugi
    from celery_tsumugi.body.context import Context, context
    from celery_tsumugi.body.steps.aio import AsyncStep
    from celery_tsumugi.body.steps.step import Step
    from celery_tsumugi.body.steps.waits import Message
    from celery_tsumugi.codec.fan_outs import FanOut
    from celery_tsumugi.definition.builder import FlowBuilder
    from celery_tsumugi.definition.deps import Deps, FanOutNode, Node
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
        NotCollectedError,
        NotFoundError,
        NotInRunError,
        ResultExpiredError,
        RunAlreadyExistsError,
        RunCancelledError,
        RunChangedError,
        RunFailedError,
        RunNotFoundError,
        StepFailedError,
        StoreFormatError,
        StoreRefusedError,
        StoreUnavailableError,
        TsumugiError,
        UnstorableValueError,
        ValueTooLargeError,
    )
    from celery_tsumugi.model.args import Args
    from celery_tsumugi.model.failure import RunFailure
    from celery_tsumugi.model.options import Backoff, Rate
    from celery_tsumugi.model.shape import Kind, NodeShape
    from celery_tsumugi.model.states import NodeState, RunState

__version__ = "0.2.0"

__all__ = [
    "ActionStatus",
    "Args",
    "AsyncStep",
    "AttemptStatus",
    "AttemptTimeoutError",
    "Awaited",
    "Backoff",
    "Box",
    "ConfigurationError",
    "Context",
    "DependencyError",
    "Deps",
    "EarlierInput",
    "ErrorCount",
    "EventTimeoutError",
    "FanOut",
    "FanOutNode",
    "Finding",
    "Flow",
    "FlowBuilder",
    "FlowDefinitionError",
    "FlowNotFoundError",
    "FlowSummary",
    "InvalidInputError",
    "InvalidStateError",
    "Kind",
    "LimitStatus",
    "LogLine",
    "Message",
    "Node",
    "NodeNotFoundError",
    "NodeShape",
    "NodeState",
    "NodeStatus",
    "NonRecoverableError",
    "NotCollectedError",
    "NotFoundError",
    "NotInRunError",
    "PlannedNode",
    "Progress",
    "Rate",
    "ResultExpiredError",
    "Run",
    "RunAlreadyExistsError",
    "RunCancelledError",
    "RunChangedError",
    "RunCount",
    "RunFailedError",
    "RunFailure",
    "RunFilters",
    "RunNotFoundError",
    "RunPage",
    "RunState",
    "RunStatus",
    "ScheduleStatus",
    "Selection",
    "Step",
    "StepFailedError",
    "StepStatus",
    "StoreFormatError",
    "StoreRefusedError",
    "StoreStatus",
    "StoreUnavailableError",
    "Tsumugi",
    "TsumugiError",
    "UnstorableValueError",
    "ValueTooLargeError",
    "WorkerStatus",
    "Workflow",
    "acting_as",
    "context",
    "signals",
]

# Every `celery` command imports this package for its entry point, so names load at first use.
# A name comes from the first of these modules that has it. Quick imports come first.
_MODULES = (
    "errors",
    "model.states",
    "model.args",
    "model.failure",
    "model.options",
    "model.shape",
    "codec.fan_outs",
    "api.status",
    "definition.deps",
    "definition.builder",
    "body.context",
    "body.steps.step",
    "api.acting",
    "api.filters",
    "api.run",
    "api.selection",
    "api.flow",
    "api.tsumugi",
)

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name):
        if name == "signals":
            return import_module(f"{__name__}.signals")
        if name in __all__:
            for module in _MODULES:
                if name in (names := vars(import_module(f"{__name__}.{module}"))):
                    return globals().setdefault(name, names[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
