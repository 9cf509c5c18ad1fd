"""Gives a workflow its ``on_failure`` task, as a second declared node of its runs."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from celery_tsumugi.definition.builder import FlowBuilder
from celery_tsumugi.definition.registry import Registry, as_runnable, is_signature
from celery_tsumugi.definition.runnable import I, R_co
from celery_tsumugi.definition.workflows import WorkflowDefinition
from celery_tsumugi.errors import FlowDefinitionError
from celery_tsumugi.model.args import Args
from celery_tsumugi.model.shape import ON_FAILURE, Shape, with_handlers_last


class HandledWorkflow(WorkflowDefinition[I, R_co]):
    """It has what `callbacks` needs of a flow to decide that node."""

    def __init__(
        self, owner: Registry, name: str, input: Any, returns: Any, **options: Any
    ) -> None:
        task = options.pop("on_failure", None)
        super().__init__(owner, name, input, returns, **options)
        if as_runnable(task) or is_signature(task):
            raise FlowDefinitionError(
                f"workflow {name!r}: on_failure must be a Celery task or a task's name, since it "
                f"is called with the input and the failure, and {task!r} is neither"
            )

        def declare(f: FlowBuilder[Any]) -> None:
            f.on_failure(ON_FAILURE, task, input=Args(f.input, f.failure))

        self.builder: FlowBuilder[I] = FlowBuilder(owner, name, declare)
        if task is not None:
            declare(self.builder)
            self.declarations = self.builder.close()

    @cached_property
    def shape(self) -> Shape:
        plain, name_of = super().shape, self.owner.name_of
        handlers = [replace(d.shape, task=name_of(d.target)) for d in self.declarations.values()]
        return replace(plain, nodes=with_handlers_last([*plain.nodes, *handlers]))

    def rebuild_node(self, node_id: str, value: Any) -> Any:
        return self.rebuild_result(value)
