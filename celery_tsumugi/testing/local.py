"""`run_locally`, which runs a flow's real tasks in the test's process, on a store in memory."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from celery_tsumugi.api import durable_canvas, starting
from celery_tsumugi.api.run import Run
from celery_tsumugi.codec.values import encode
from celery_tsumugi.definition.registry import Registry, as_runnable, is_signature
from celery_tsumugi.definition.runnable import Runnable
from celery_tsumugi.eager import LocalRuntime
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.runs import events as event_rules
from celery_tsumugi.engine.runs import lifecycle
from celery_tsumugi.errors import InvalidInputError, InvalidStateError
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.messages import Notice
from celery_tsumugi.model.states import RUN_FINISHED

J = TypeVar("J")
R = TypeVar("R")


class _WithEvents(LocalRuntime):
    """Sends the events to each run as it begins, subflows included."""

    def __init__(self, registry: Registry, events: Mapping[str, object]) -> None:
        super().__init__(registry)
        limit = registry.settings.max_value_size
        self._events = {n: encode(value, limit, f"the event {n!r}") for n, value in events.items()}

    def on_notice(self, notice: Notice) -> None:
        super().on_notice(notice)
        for name in self._events if notice.signal == "run_started" else ():
            # A resumed run has it already.
            with suppress(InvalidStateError):
                self.commit_only(partial(self._send, notice.details["run_id"], name))

    def _send(self, run_id: str, name: str, draft: Draft) -> None:
        event_rules.send(draft, lifecycle.existing(draft, run_id), name, self._events[name])


def run_locally(
    flow: Runnable[J, R] | Mapping[str, Any],
    input: J | Args[...] | Mapping[str, Any] | None = None,
    *,
    events: Mapping[str, object] | None = None,
) -> Run[R]:
    """Runs the real tasks in this process, skipping sleeps and backoff."""
    run = starting.prepare(_WithEvents(_registry_of(flow), events or {}), flow, input, {})()
    if run.status(detail="none").state not in RUN_FINISHED:
        waiting = (node for node in run.nodes(detail="none") if node.waiting_for)
        causes = "; ".join(f"{node.id!r} waits for {node.waiting_for}" for node in waiting)
        raise InvalidStateError(
            f"run {run.id!r} cannot finish: {causes}. Pass what it waits for as events={{...}}."
        )
    return run


def _registry_of(target: Any) -> Registry:
    if is_signature(target):
        if (runtime := durable_canvas.runtime_of(target.app)) is None:
            raise InvalidInputError("the app of this signature has no Tsumugi(app)")
        return runtime.registry
    if (runnable := as_runnable(target)) is None:
        raise InvalidInputError(
            f"run_locally takes a flow, a workflow or a signature, not {target!r}; "
            "call a task directly, under fake_context()"
        )
    return cast(Registry, runnable.owner)
