"""`FlowBuilder`, the ``f`` of a flow's function. It checks each node as it is declared."""

import typing
from collections.abc import Callable, Coroutine, Iterable, Mapping, Set
from dataclasses import replace
from functools import cached_property
from typing import (
    Any,
    Generic,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    get_args,
    overload,
)

from celery_tsumugi.definition import template_checks
from celery_tsumugi.definition.declarations import Declaration, as_callback
from celery_tsumugi.definition.deps import Deps, FanOutNode, Node
from celery_tsumugi.definition.references import Reference, Source, is_reference
from celery_tsumugi.definition.registry import Registry, as_runnable, is_flow, is_signature, kind_of
from celery_tsumugi.definition.runnable import I, Runnable, refusing
from celery_tsumugi.definition.signatures import first_parameter_hint
from celery_tsumugi.definition.templates import (
    refuse_references,
)
from celery_tsumugi.errors import FlowDefinitionError
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.failure import RunFailure
from celery_tsumugi.model.names import (
    Duration,
    Id,
    check_count,
    check_flag,
    check_id,
    check_seconds,
    suggestion,
)
from celery_tsumugi.model.options import NodeOptions, check_options
from celery_tsumugi.model.shape import (
    ON_FAILURE,
    Kind,
    NodeShape,
    Trigger,
)

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
J = TypeVar("J")

Keywords = Mapping[str, Any]

MAX_BATCH = 100


class Value(Protocol):
    """Any value. In a union with ``object``, a lambda's parameters would lose their types."""

    def __repr__(self) -> str: ...


class Placement(TypedDict, total=False):
    after: Iterable[Node[Any]]
    trigger: Trigger


class TaskOptions(Placement, NodeOptions, total=False):
    pass


class FanOutOptions(TaskOptions, total=False):
    collect: bool
    max_failures: int | None
    fail_fast: bool
    max_parallel: int | None
    batch: int | None


class FlowBuilder(Generic[I]):
    """The type argument is that of the flow's input."""

    def __init__(self, registry: Registry, flow: str, function: Callable[..., Any]) -> None:
        self._registry = registry
        self._flow = flow
        self._function = function
        self._declarations: dict[str, Declaration] = {}
        self._closed = False

    @property
    def input(self) -> I:
        """A reference to the run's input."""
        return cast(I, Reference(Source(self, "input")))

    @property
    def item(self) -> Any:
        """A reference to the item, for a fan-out's ``input`` and ``key``."""
        return Reference(Source(self, "item"))

    @property
    def failure(self) -> RunFailure:
        """A reference to why the run fails, for `on_failure`."""
        return cast(RunFailure, Reference(Source(self, "failure")))

    @cached_property
    def input_type(self) -> Any:
        with refusing(FlowDefinitionError, f"flow {self._flow!r}"):
            arguments = typing.get_args(first_parameter_hint(self._function))
        return arguments[0] if arguments else Any

    # fmt: off
    @overload
    def node(
        self, id: Id, task: Runnable[J, R], *,
        input: Callable[[I, Deps], J | Keywords] | J | Keywords | None = None,
        when: Callable[[I, Deps], object] | Value | None = None, **options: Unpack[TaskOptions],
    ) -> Node[R]: ...
    @overload
    def node(
        self, id: Id, task: Callable[P, Coroutine[Any, Any, R]], *,
        input: Callable[[I, Deps], Args[P] | Keywords] | Args[P] | Keywords | None = None,
        when: Callable[[I, Deps], object] | Value | None = None, **options: Unpack[TaskOptions],
    ) -> Node[R]: ...
    @overload
    def node(
        self, id: Id, task: Callable[P, R], *,
        input: Callable[[I, Deps], Args[P] | Keywords] | Args[P] | Keywords | None = None,
        when: Callable[[I, Deps], object] | Value | None = None, **options: Unpack[TaskOptions],
    ) -> Node[R]: ...
    @overload
    def node(
        self, id: Id, task: str, *,
        input: Callable[[I, Deps], Args[...] | Keywords] | Args[...] | Keywords | None = None,
        when: Callable[[I, Deps], object] | Value | None = None, **options: Unpack[TaskOptions],
    ) -> Node[Any]: ...
    # fmt: on
    def node(
        self, id: Id, task: Any, *, input: Any = None, when: Any = None, **options: Any
    ) -> Any:
        """Runs a Celery task, a signature, a workflow, or some other worker's task of that name."""
        with self._checking(id):
            self._registry.check_target(task)
            if is_flow(task):
                raise ValueError(f"{task.name!r} is a flow; use f.subflow")
            shape = NodeShape("", kind_of(task))
            return self._declare(shape, id, task, options, input=input, when=when)

    # fmt: off
    @overload
    def fan_out(
        self, id: Id, task: Runnable[J, R], *,
        over: Callable[[I, Deps], Iterable[T]] | Iterable[T],
        input: Callable[[T, I, Deps], J | Keywords] | J | Keywords | None = None,
        key: Callable[[T], Id] | Id | None = None,
        when: Callable[[I, Deps], object] | Value | None = None, **options: Unpack[FanOutOptions],
    ) -> FanOutNode[R]: ...
    @overload
    def fan_out(
        self, id: Id, task: Callable[P, Coroutine[Any, Any, R]], *,
        over: Callable[[I, Deps], Iterable[T]] | Iterable[T],
        input: Callable[[T, I, Deps], Args[P] | Keywords] | Args[P] | Keywords | None = None,
        key: Callable[[T], Id] | Id | None = None,
        when: Callable[[I, Deps], object] | Value | None = None, **options: Unpack[FanOutOptions],
    ) -> FanOutNode[R]: ...
    @overload
    def fan_out(
        self, id: Id, task: Callable[P, R], *,
        over: Callable[[I, Deps], Iterable[T]] | Iterable[T],
        input: Callable[[T, I, Deps], Args[P] | Keywords] | Args[P] | Keywords | None = None,
        key: Callable[[T], Id] | Id | None = None,
        when: Callable[[I, Deps], object] | Value | None = None, **options: Unpack[FanOutOptions],
    ) -> FanOutNode[R]: ...
    @overload
    def fan_out(
        self, id: Id, task: str, *, over: Callable[[I, Deps], Iterable[T]] | Iterable[T],
        input: Callable[[T, I, Deps], Args[...] | Keywords] | Args[...] | Keywords | None = None,
        key: Callable[[T], Id] | Id | None = None,
        when: Callable[[I, Deps], object] | Value | None = None, **options: Unpack[FanOutOptions],
    ) -> FanOutNode[Any]: ...
    # fmt: on
    def fan_out(
        self,
        id: Id,
        task: Any,
        *,
        over: Any,
        input: Any = None,
        key: Any = None,
        when: Any = None,
        **options: Any,
    ) -> Any:
        """Runs a child for each item of ``over``. Given a flow, each child is a subflow."""
        with self._checking(id):
            self._registry.check_target(task)
            if over is None:
                template_checks.check_items(over)
            batch = options.pop("batch", None)
            if batch == 1 and kind_of(task) is not Kind.SUBFLOW:
                options.setdefault("inline", False)
            shape = NodeShape(
                "",
                Kind.FAN_OUT,
                child_kind=kind_of(task),
                collect=bool(options.pop("collect", False)),
                max_failures=_pop_count(options, "max_failures", least=0, default=0),
                max_parallel=_pop_count(options, "max_parallel", least=1, default=None),
                batch=1 if batch is None else check_count(batch, "batch", most=MAX_BATCH),
                fail_fast=check_flag(options.pop("fail_fast", False), "fail_fast"),
            )
            if shape.fail_fast and shape.max_failures is None:
                raise ValueError("fail_fast needs a number for max_failures; None tolerates all")
            if shape.batch > 1 and shape.child_kind is Kind.CHAIN:
                raise ValueError("batch is for the children of one task, not of a signature")
            return self._declare(
                shape, id, task, options, input=input, when=when, over=over, key=key
            )

    def subflow(
        self,
        id: Id,
        flow: Runnable[J, R],
        *,
        input: Callable[[I, Deps], J | Keywords] | J | Keywords | None = None,
        when: Callable[[I, Deps], object] | Value | None = None,
        **placement: Unpack[Placement],
    ) -> Node[R]:
        """Starts a flow or a workflow as a run of its own, and gives its result."""
        with self._checking(id):
            if not as_runnable(flow):
                raise ValueError(f"a subflow must be a flow or a workflow, not {flow!r}")
            self._registry.check_target(flow)
            shape = NodeShape("", Kind.SUBFLOW)
            return self._declare(shape, id, flow, dict(placement), input=input, when=when)

    def wait_for_event(
        self,
        id: Id,
        *,
        timeout: Duration | None = None,
        when: Callable[[I, Deps], object] | Value | None = None,
        **placement: Unpack[Placement],
    ) -> Node[Any]:
        """Waits for ``run.send(id, value)``, and gives the value."""
        with self._checking(id):
            seconds = None if timeout is None else check_seconds(timeout, "timeout")
            shape = NodeShape("", Kind.EVENT, timeout=seconds)
            return self._declare(shape, id, None, dict(placement), when=when)

    # fmt: off
    @overload
    def on_failure(
        self, id: Id, task: Runnable[J, Any], *,
        input: Callable[[I, Deps], J | Keywords] | J | Keywords | None = None,
        when: Callable[[I, Deps], object] | Value | None = None, **options: Unpack[NodeOptions],
    ) -> None: ...
    @overload
    def on_failure(
        self, id: Id, task: Callable[P, Any], *,
        input: Callable[[I, Deps], Args[P] | Keywords] | Args[P] | Keywords | None = None,
        when: Callable[[I, Deps], object] | Value | None = None, **options: Unpack[NodeOptions],
    ) -> None: ...
    @overload
    def on_failure(
        self, id: Id, task: str, *,
        input: Callable[[I, Deps], Args[...] | Keywords] | Args[...] | Keywords | None = None,
        when: Callable[[I, Deps], object] | Value | None = None, **options: Unpack[NodeOptions],
    ) -> None: ...
    # fmt: on
    def on_failure(
        self, id: Id, task: Any, *, input: Any = None, when: Any = None, **options: Any
    ) -> None:
        """Runs a task when the run is about to end FAILED. No node can come after it."""
        with self._checking(id):
            if placed := sorted(options.keys() & Placement.__annotations__.keys()):
                raise ValueError(f"on_failure takes no {placed[0]}; it comes after all other nodes")
        declare: Any = self.subflow if is_flow(task) else self.node
        plain = self._declarations[declare(id, task, input=input, when=when, **options).id]
        shape = replace(plain.shape, trigger=ON_FAILURE)
        self._declarations[shape.id] = replace(plain, shape=shape)

    @property
    def is_closed(self) -> bool:
        return self._closed

    def owns(self, node: object) -> bool:
        return isinstance(node, Node) and node.builder is self

    def close(self) -> Mapping[str, Declaration]:
        if not self._declarations:
            raise FlowDefinitionError(f"flow {self._flow!r} has no nodes; declare one with f.node")
        for node in self._declarations.values():
            if node.shape.trigger != ON_FAILURE and any(s.root == "failure" for s in node.sources):
                raise FlowDefinitionError(
                    f"flow {self._flow!r}, node {node.shape.id!r}: only f.on_failure has "
                    "f.failure. For the error of one node, use `lambda i, d: d.error(node)`."
                )
        self._closed = True
        return self._declarations

    def _checking(self, id: Id) -> Any:
        return refusing(FlowDefinitionError, f"flow {self._flow!r}, node {id!r}")

    def _declare(
        self, shape: NodeShape, id: Id, target: Any, options: dict[str, Any], **callbacks: Any
    ) -> Node[Any]:
        node_id = check_id(id, "its id")
        if self._closed:
            raise ValueError("the flow is already defined; use context().spawn to add to a run")
        if node_id in self._declarations:
            raise ValueError("the id is used twice")
        if is_signature(target):
            refuse_references(target, "the signature", "Give its arguments as input=Args(...)")
        for name in options.keys() - {"after"}:
            refuse_references(options[name], f"the option {name}", "Use `lambda i, d: ...`")
        callbacks = {n: as_callback(n, given, shape.kind) for n, given in callbacks.items()}
        sources = template_checks.check(
            self._registry.app, self, self._root_hint, target, callbacks
        )
        reads = tuple(dict.fromkeys(source.node_id for source in sources if source.node_id))
        after, trigger = self._placement(options, reads)
        checked = check_options(options)
        if options and {shape.kind, shape.child_kind} & {Kind.SUBFLOW, Kind.EVENT}:
            raise ValueError(
                f"unknown option {next(iter(options))!r}: only tasks take node options. "
                "A flow is a subflow here, and so is a workflow with on_failure."
            )
        shape = replace(shape, id=node_id, after=after, trigger=trigger, options=checked.values)
        shape = replace(shape, reads=reads, has_condition=callbacks.get("when") is not None)
        self._declarations[node_id] = Declaration(
            shape, target, checked, sources=tuple(sources), **callbacks
        )
        return (FanOutNode if shape.kind is Kind.FAN_OUT else Node)(node_id, self)

    def _root_hint(self, source: Source) -> Any:
        if source.node_id is None:
            return RunFailure if source.root == "failure" else self.input_type
        return self._declarations[source.node_id].hint(of_values=source.root == "values")

    def _placement(
        self, options: dict[str, Any], reads: tuple[str, ...]
    ) -> tuple[tuple[str, ...], Trigger]:
        after, trigger = options.pop("after", None), options.pop("trigger", None)
        after = after if is_reference(after) else after or ()
        if is_reference(after) or isinstance(after, str) or not isinstance(after, Iterable):
            raise ValueError(f"after must be a list of nodes, not {after!r}")
        is_unordered, after = isinstance(after, Set), list(after)
        for node in after:
            if not self.owns(node):
                whose = "a node of another flow" if isinstance(node, Node) else "not a node"
                raise ValueError(f"after holds {node!r}, which is {whose}")
        if trigger is not None and trigger not in get_args(Trigger):
            hint = suggestion(str(trigger), get_args(Trigger))
            raise ValueError(f"unknown trigger {trigger!r}{hint}")
        if trigger is not None and not (after or reads):
            raise ValueError(f"trigger={trigger!r} needs nodes in after")
        ids = dict.fromkeys(node.id for node in after)
        # A set's order differs between processes, and would make a version of each.
        listed = sorted(ids) if is_unordered else ids
        return tuple(dict.fromkeys((*listed, *reads))), trigger or "success"


def _pop_count(options: dict[str, Any], name: str, least: int, default: int | None) -> int | None:
    value = options.pop(name, default)
    return None if value is None else check_count(value, name, least)
