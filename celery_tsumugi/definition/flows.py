"""Defines a flow: calls its function once, and keeps the nodes that it declared on the builder."""

import typing
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Unpack

from celery_tsumugi.codec import hints, restoring
from celery_tsumugi.codec.labels import type_digest
from celery_tsumugi.definition.builder import FlowBuilder
from celery_tsumugi.definition.deps import Node
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.definition.runnable import I, R_co, Runnable, RunOptions, refusing
from celery_tsumugi.errors import FlowDefinitionError
from celery_tsumugi.model.shape import Shape


class FlowDefinition(Runnable[I, R_co]):
    def __init__(
        self,
        registry: Registry,
        function: Callable[[FlowBuilder[I]], Node[R_co] | None],
        name: str,
        **options: Unpack[RunOptions],
    ) -> None:
        self._refuse_unknown(f"flow {name!r}", options, RunOptions.__annotations__)
        super().__init__(registry, name, options)
        self._registry = registry
        self._module = function.__module__
        self.builder: FlowBuilder[I] = FlowBuilder(registry, name)
        self.result = function(self.builder)
        self.declarations = self.builder.close()
        if self.result is not None and not self.builder.owns(self.result):
            raise FlowDefinitionError(
                f"flow {name!r} must return one of its own nodes or None, not {self.result!r}"
            )
        with refusing(FlowDefinitionError, f"flow {name!r}"):
            arguments = typing.get_args(hints.first_parameter_hint(function))
        self.input_type = arguments[0] if arguments else Any

    @cached_property
    def shape(self) -> Shape:
        """It is built on first use, since asking a lazy task for its name finalizes the app."""
        name_of = self._registry.name_of
        nodes = tuple(
            replace(node.shape, task=None if node.target is None else name_of(node.target))
            for node in self.declarations.values()
        )
        result = self.result.id if self.result else None
        return Shape(self.name, nodes, result, input=type_digest(self.input_type, self._module))

    def rebuild_result(self, value: Any) -> Any:
        return self.rebuild_node(self.result.id, value) if self.result else restoring.plain(value)

    def rebuild_node(self, node_id: str, value: Any) -> Any:
        return self._registry.rebuild_declared(self.shape.by_id[node_id], value)
