"""Defines a flow: calls its function once, and keeps the nodes that it declares."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import (
    Any,
    Unpack,
)

from celery_tsumugi.codec import restoring
from celery_tsumugi.codec.labels import type_digest
from celery_tsumugi.definition.builder import FlowBuilder
from celery_tsumugi.definition.declarations import Declaration
from celery_tsumugi.definition.deps import Node
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.definition.runnable import I, R_co, Runnable, RunOptions, refusing
from celery_tsumugi.definition.templates import (
    refusing_references_in_models,
)
from celery_tsumugi.errors import FlowDefinitionError
from celery_tsumugi.model.names import (
    check_flag,
)
from celery_tsumugi.model.shape import (
    ON_FAILURE,
    Shape,
    with_handlers_last,
)


class FlowOptions(RunOptions, total=False):
    fail_fast: bool


class FlowDefinition(Runnable[I, R_co]):
    def __init__(
        self,
        registry: Registry,
        function: Callable[[FlowBuilder[I]], Node[R_co] | None],
        name: str,
        **options: Unpack[FlowOptions],
    ) -> None:
        self._refuse_unknown(f"flow {name!r}", options, FlowOptions.__annotations__)
        super().__init__(registry, name, options)
        self._registry = registry
        self._module = function.__module__
        self.builder: FlowBuilder[I] = FlowBuilder(registry, name, function)
        with refusing_references_in_models(name):
            self.result = function(self.builder)
        self.declarations: Mapping[str, Declaration] = self.builder.close()
        if all(node.shape.trigger == ON_FAILURE for node in self.declarations.values()):
            raise FlowDefinitionError(f"flow {name!r} has only on_failure; add a node with f.node")
        if self.result is not None and not self.builder.owns(self.result):
            raise FlowDefinitionError(
                f"flow {name!r} must return one of its own nodes or None, not {self.result!r}"
            )
        with refusing(FlowDefinitionError, f"flow {name!r}"):
            self._fail_fast = check_flag(options.get("fail_fast", False), "fail_fast")
        self.input_type = self.builder.input_type

    def result_hint(self) -> Any:
        return self.declarations[self.result.id].hint() if self.result else Any

    @cached_property
    def shape(self) -> Shape:
        """It is built on first use, since asking a lazy task for its name finalizes the app."""
        name_of = self._registry.name_of
        nodes = with_handlers_last(
            replace(node.shape, task=None if node.target is None else name_of(node.target) or None)
            for node in self.declarations.values()
        )
        result = self.result.id if self.result else None
        digest = type_digest(self.input_type, self._module)
        return Shape(self.name, nodes, result, input=digest, fail_fast=self._fail_fast)

    def rebuild_result(self, value: Any) -> Any:
        return self.rebuild_node(self.result.id, value) if self.result else restoring.plain(value)

    def rebuild_node(self, node_id: str, value: Any) -> Any:
        return self._registry.rebuild_declared(self.shape.by_id[node_id], value)
