"""`fake_context`, which lets a test call a task's or a workflow's function with no run."""

import asyncio
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn, Unpack, cast

from celery_tsumugi.blocks import contextmanager
from celery_tsumugi.body.context import Context, current_context
from celery_tsumugi.body.coroutines import run_to_end
from celery_tsumugi.body.steps.step import Step
from celery_tsumugi.body.steps.waits import Message
from celery_tsumugi.definition.registry import is_signature
from celery_tsumugi.definition.runnable import refusing
from celery_tsumugi.errors import EventTimeoutError, InvalidInputError, NodeNotFoundError
from celery_tsumugi.model.names import Id, check_id
from celery_tsumugi.model.options import NodeOptions, check_options


class Spawned(NamedTuple):
    id: str
    task: Any
    input: Any
    options: Mapping[str, Any]


class Restarted(BaseException):
    """What ``step.restart(input)`` raises under `fake_context`."""

    def __init__(self, input: Any) -> None:
        self.input = input


@dataclass
class FakeContext(Context):
    run_id: str = "fake:run"
    node_id: str = "node"
    attempt: int = 1
    scheduled_for: datetime | None = None
    idempotency_key: str = "fake-idempotency-key"
    cancel_requested: bool = False
    replaying: bool = False
    # What `results(node_id)` and `step.wait_for_event(name)` give.
    fan_outs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    events: Mapping[str, Any] = field(default_factory=dict)
    # Pairs of a topic and a value, for `step.receive`, which takes them from this list.
    messages: list[tuple[Id, Any]] = field(default_factory=list)

    spawned: list[Spawned] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    progress: Any = None

    @cached_property
    def step(self) -> Step:
        return cast(Step, _FakeStep(self.events, self.messages))

    def heartbeat(self, progress: object = None) -> None:
        if progress is not None:
            self.progress = progress

    def log(self, message: object) -> None:
        self.logs.append(str(message))

    def spawn(self, id: Id, task: Any, input: Any = None, **options: Unpack[NodeOptions]) -> None:
        with refusing(InvalidInputError):
            key = check_id(id, "a spawned child's id")
            check_options(options)
        if all(child.id != key for child in self.spawned):
            self.spawned.append(Spawned(key, task, input, options))

    def results(self, node_id: str) -> Iterator[tuple[str, Any]]:
        if node_id not in self.fan_outs:
            raise NodeNotFoundError(f"pass fan_outs={{{node_id!r}: {{...}}}} to fake_context")
        return iter(self.fan_outs[node_id].items())


class _FakeStep:
    """Calls steps at once, and remembers nothing."""

    def __init__(self, events: Mapping[str, Any], messages: list[tuple[Id, Any]]) -> None:
        self._events, self._messages = events, messages
        self.aio = _FakeAsyncStep(self)

    def do(self, name: str, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(fn) is partial:
            fn, args, kwargs = fn.func, fn.args + args, fn.keywords | kwargs
        if is_signature(fn):
            # Calling a chain or a group would send it to the broker.
            return fn.clone().apply(args, kwargs).get(disable_sync_subtasks=False)
        return run_to_end(fn(*args, **kwargs))

    def parallel(self, steps: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.do(name, fn) for name, fn in steps.items()}

    def wait_for_event(self, name: str, timeout: object = None) -> Any:
        if name not in self._events:
            raise EventTimeoutError(f"fake_context was given no event {name!r}")
        return self._events[name]

    def receive(self, name: str, *topics: Id, timeout: object = None) -> Message:
        for index, (topic, value) in enumerate(self._messages):
            if str(topic) in map(str, topics):
                del self._messages[index]
                return Message(str(topic), value)
        raise EventTimeoutError(f"fake_context has no message left of the topics {topics!r}")

    def restart(self, input: Any = None) -> NoReturn:
        raise Restarted(input)

    def _skip(self, *args: Any, **kwargs: Any) -> None:
        """Sleeps take no time here, and no run is aborted."""

    wait = wait_until = on_abort = _skip


class _FakeAsyncStep:
    def __init__(self, step: _FakeStep) -> None:
        self._step = step

    async def do(self, name: str, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutinefunction(fn):
            return await fn(*args, **kwargs)
        return await asyncio.to_thread(self._step.do, name, fn, *args, **kwargs)

    async def wait_for_event(self, name: str, timeout: object = None) -> Any:
        return self._step.wait_for_event(name)

    async def receive(self, name: str, *topics: Id, timeout: object = None) -> Message:
        return self._step.receive(name, *topics)

    async def _skip(self, *args: Any, **kwargs: Any) -> None:
        """Sleeps take no time here."""

    wait = wait_until = _skip


@contextmanager
def fake_context(**fields: Any) -> Iterator[FakeContext]:
    """For calling a task's body directly. The fields are those of `FakeContext`."""
    fake = FakeContext(**fields)
    previous = current_context.set(fake)
    try:
        yield fake
    finally:
        current_context.reset(previous)
