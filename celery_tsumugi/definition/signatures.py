"""What a Celery task's signature tells about its arguments and its result."""

import inspect
from inspect import Parameter
from types import GenericAlias
from typing import Any

from celery import Task

from celery_tsumugi.errors import InvalidInputError
from celery_tsumugi.model import hints, restoring
from celery_tsumugi.model.args import Args, decode_payload

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class TaskSignature:
    def __init__(self, task: Task) -> None:
        self._task = task
        # With `autoretry_for`, `run` is Celery's wrapper.
        function = getattr(task, "_orig_run", task.run)
        self._signature = inspect.signature(function)
        annotations = hints.hints_of(function)
        parameters = self._signature.parameters.values()
        self.positional = [p.name for p in parameters if p.kind in _POSITIONAL]
        self._rest = {p.kind: p.name for p in parameters if p.kind not in _POSITIONAL}
        self.returns = annotations.pop("return", Any)
        self._hints = {name: hint for name, hint in annotations.items() if hints.has_class(hint)}
        self._all_hints = GenericAlias(tuple, tuple(self._hints.values()))

    def check(self, arguments: Args[...]) -> None:
        """As Celery checks a call, unless the task has ``typing=False``."""
        if self._task.typing and (header := getattr(self._task, "__header__", None)):
            try:
                header(*arguments.args, **arguments.kwargs)
            except TypeError as error:
                message = f"task {self._task.name!r} refuses its arguments: {error}"
                raise InvalidInputError(message) from error

    def by_name(self, arguments: Args[...]) -> dict[str, Any]:
        bound = self._signature.bind_partial(*arguments.args, **arguments.kwargs)
        bound.apply_defaults()
        return bound.arguments

    def arguments(self, payload: str) -> tuple[list[Any], dict[str, Any]]:
        if not self._hints:
            return decode_payload(payload)
        args, kwargs = decode_payload(payload, self._all_hints)
        more = [self._rest.get(Parameter.VAR_POSITIONAL, "")] * len(args)
        other = self._rest.get(Parameter.VAR_KEYWORD, "")
        named = self._signature.parameters
        return (
            list(map(self._rebuild, self.positional + more, args)),
            {k: self._rebuild(k if k in named else other, v) for k, v in kwargs.items()},
        )

    def _rebuild(self, name: str, value: object) -> Any:
        what = f"argument {name!r} of task {self._task.name!r}"
        try:
            return restoring.rebuild(value, self._hints.get(name, Any), what)
        except Exception:
            if self._task._dump_pydantic_arguments is None:
                raise
            # With `pydantic=True` Celery validates next, with the task's own context.
            return value
