"""Test your flows, workflows and tasks with no server."""

from celery_tsumugi.testing.fakes import FakeContext, Restarted, Spawned, fake_context
from celery_tsumugi.testing.local import run_locally
from celery_tsumugi.testing.simulation import Simulation, simulate_flow

__all__ = [
    "FakeContext",
    "Restarted",
    "Simulation",
    "Spawned",
    "fake_context",
    "run_locally",
    "simulate_flow",
]
