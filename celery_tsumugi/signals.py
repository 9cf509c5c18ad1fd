"""Signals, sent after the commit by the process that made it. The sender is the flow's name."""

from celery.utils.dispatch import Signal

__all__ = ["attempt_failed", "keeper_error", "node_finished", "run_finished", "run_started"]

run_started = Signal(name="run_started", providing_args={"run_id"})
run_finished = Signal(name="run_finished", providing_args={"run_id", "state", "error"})
node_finished = Signal(
    name="node_finished", providing_args={"run_id", "node_id", "task", "state", "error"}
)
attempt_failed = Signal(
    name="attempt_failed",
    providing_args={"run_id", "node_id", "task", "attempt", "outcome", "error"},
)
# Its sender is the worker's host name.
keeper_error = Signal(name="keeper_error", providing_args={"exception", "timer"})
