"""Defines a workflow. Its function may be attached later, or only in another code base."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from celery_tsumugi import compat
from celery_tsumugi.codec import callables, restoring, validation
from celery_tsumugi.codec.labels import type_digest
from celery_tsumugi.codec.recasting import recast
from celery_tsumugi.codec.values import Stored, decode, encode
from celery_tsumugi.definition.runnable import I, R_co, Runnable, RunOptions, refusing
from celery_tsumugi.definition.signatures import first_parameter_hint, signature_of
from celery_tsumugi.errors import FlowDefinitionError, InvalidInputError
from celery_tsumugi.model.options import NodeOptions, check_options
from celery_tsumugi.model.shape import Shape


class WorkflowOptions(RunOptions, NodeOptions, total=False):
    on_failure: Callable[..., Any] | str | None


class WorkflowDefinition(Runnable[I, R_co]):
    def __init__(self, owner: object, name: str, input: Any, returns: Any, **options: Any) -> None:
        """A type that is None is taken from the function's annotations."""
        for_runs = {key: options.pop(key) for key in RunOptions.__annotations__ if key in options}
        super().__init__(owner, name, for_runs)
        self._refuse_unknown(f"workflow {name!r}", options, WorkflowOptions.__annotations__)
        with refusing(FlowDefinitionError, f"workflow {name!r}"):
            self.options = check_options(options)
        self._input, self._returns = input, returns
        self.function: Callable[..., Any] | None = None

    def attach(self, function: Callable[..., Any]) -> None:
        if self.function is not None:
            handler = getattr(self.function, "__qualname__", self.function)
            raise FlowDefinitionError(f"workflow {self.name!r} already has a handler, {handler}")
        if self.name in compat.registered_tasks(self.owner.app):
            raise FlowDefinitionError(
                f"workflow {self.name!r} has the name of a Celery task; give it another name=..."
            )
        try:
            signature_of(function).bind("input", "step")
        except TypeError:
            raise FlowDefinitionError(
                f"workflow {self.name!r}: its function must take two arguments, the input and "
                "the Step"
            ) from None
        self.function = function

    @cached_property
    def shape(self) -> Shape:
        # An annotation that does not resolve fails this workflow, not the worker that lists it.
        with suppress(FlowDefinitionError):
            module = getattr(self.function, "__module__", "")
            return Shape.single(self.name, type_digest(self.input_type, module))
        return Shape.single(self.name)

    @cached_property
    def input_type(self) -> Any:
        if self._input is not None or self.function is None:
            return self._input or Any
        with refusing(FlowDefinitionError, f"workflow {self.name!r}"):
            return first_parameter_hint(self.function)

    @cached_property
    def result_type(self) -> Any:
        return self.result_hint()

    def result_hint(self) -> Any:
        if self._returns is not None or self.function is None:
            return self._returns or Any
        return callables.return_hint(self.function)

    def check_again(self, value: object, *, has_begun: bool) -> Any:
        """Validates a stored input again, since this worker's type may be stricter.

        Once the function has begun, no validator can refuse the input any more.
        """
        value = self.restore_input(value, was_accepted=has_begun)
        hint, what = self.input_type, f"the input of {self.name!r}"
        check = validation.validate_accepted if has_begun else validation.check_again
        if isinstance(value, BaseModel):
            # Restoring it has compared its class's fields and constraints with the stored ones.
            if not has_begun:
                try:
                    check(recast(decode(encode(value, sys.maxsize, what)), hint), hint, what)
                except InvalidInputError:
                    # A validator may take only what the model's serializer gives.
                    check(value.model_dump(round_trip=True, warnings=False), hint, what)
        elif hint is not Any:
            # On a copy, since a validator may change what it is given.
            text = encode(value, sys.maxsize, what, validated=True)
            check(recast(restoring.restore(Stored(text), hint), hint), hint, what)
        return value

    def rebuild_result(self, value: Any) -> Any:
        return restoring.rebuild(value, self.result_type, f"the result of {self.name!r}")
