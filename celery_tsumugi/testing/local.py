"""`run_locally`, which runs a flow's real tasks in the test's process, on a store in memory."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from celery_tsumugi.api import durable_canvas, starting
from celery_tsumugi.api.run import Run
from celery_tsumugi.codec.values import encode
from celery_tsumugi.definition.registry import Registry, as_runnable, is_signature
from celery_tsumugi.definition.runnable import Runnable, refusing
from celery_tsumugi.eager import LocalRuntime
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.runs import events as event_rules
from celery_tsumugi.engine.runs import lifecycle, mail
from celery_tsumugi.errors import InvalidInputError, InvalidStateError
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.messages import Notice
from celery_tsumugi.model.names import Id, check_text
from celery_tsumugi.model.states import RUN_FINISHED

J = TypeVar("J")
R = TypeVar("R")


class _Supplied(LocalRuntime):
    """Sends the events and posts the messages to each run as it begins, subflows included."""

    def __init__(
        self,
        registry: Registry,
        events: Mapping[str, object],
        messages: Iterable[tuple[Id, object]],
    ) -> None:
        super().__init__(registry)
        limit = registry.settings.max_value_size
        self._events = {n: encode(value, limit, f"the event {n!r}") for n, value in events.items()}
        with refusing(InvalidInputError, "messages must be pairs of a topic and a value"):
            pairs = [(check_text(topic, "a topic"), value) for topic, value in messages]
        self._messages = [(t, encode(value, limit, f"the message of {t!r}")) for t, value in pairs]

    def on_notice(self, notice: Notice) -> None:
        super().on_notice(notice)
        if notice.signal != "run_started":
            return
        run_id = notice.details["run_id"]
        for name in self._events:
            # A resumed run has it already.
            with suppress(InvalidStateError):
                self.commit_only(partial(self._send, run_id, name))
        for number in range(len(self._messages)):
            # A run that has ended takes none.
            with suppress(InvalidStateError):
                self.commit_only(partial(self._post, run_id, number))

    def _post(self, run_id: str, number: int, draft: Draft) -> None:
        run = lifecycle.existing(draft, run_id)
        mail.post(draft, run, *self._messages[number], f"run_locally {number}")

    def _send(self, run_id: str, name: str, draft: Draft) -> None:
        event_rules.send(draft, lifecycle.existing(draft, run_id), name, self._events[name])


def run_locally(
    flow: Runnable[J, R] | Mapping[str, Any],
    input: J | Args[...] | Mapping[str, Any] | None = None,
    *,
    events: Mapping[str, object] | None = None,
    messages: Iterable[tuple[Id, object]] = (),
) -> Run[R]:
    """Runs the real tasks in this process, skipping sleeps and backoff."""
    runtime = _Supplied(_registry_of(flow), events or {}, messages)
    run = starting.prepare(runtime, flow, input, {})()
    if run.status(detail="none").state not in RUN_FINISHED:
        waiting = (node for node in run.nodes(detail="none") if node.waiting_for)
        causes = "; ".join(f"{node.id!r} waits for {node.waiting_for}" for node in waiting)
        raise InvalidStateError(
            f"run {run.id!r} cannot finish: {causes}. "
            "Pass what it waits for as events={...} or messages=[(topic, value), ...]."
        )
    return run


def _registry_of(target: Any) -> Registry:
    if is_signature(target):
        if (runtime := durable_canvas.runtime_of(target.app)) is None:
            raise InvalidInputError("the app of this signature has no Tsumugi(app)")
        return runtime.registry
    if isinstance(target, dict):
        raise InvalidInputError("rebuild a serialized signature with app.signature() first")
    if (runnable := as_runnable(target)) is None:
        raise InvalidInputError(
            f"run_locally takes a flow, a workflow or a signature, not {target!r}; "
            "call a task directly, under fake_context()"
        )
    return cast(Registry, runnable.owner)
