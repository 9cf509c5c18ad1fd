"""Refuses a Celery task decorator that stands above one of ours.

Celery would make a second task of a performer, or drop its own options without a word. `Tsumugi`
installs one guard on its app, and tells it what our decorators have made of plain functions.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from celery import Celery

from celery_tsumugi.errors import FlowDefinitionError


class DecoratorOrder:
    def __init__(self, app: Celery) -> None:
        # By `id`, since hashing a lazy task would evaluate it. The registry keeps each one alive.
        self._errors: dict[int, str] = {}
        self._task = app.task
        app.task = self._checked_task

    def add_performer(self, task: object, name: str) -> None:
        self._errors[id(task)] = (
            f"the decorators of {name!r} are in the wrong order: "
            "put @tsumugi.performer above @app.task or @shared_task"
        )

    def add_flow(self, flow: object, name: str) -> None:
        self._errors[id(flow)] = (
            f"{name!r} is a flow or a workflow, and cannot be a Celery task too: remove the "
            "@app.task or @shared_task above its @tsumugi.flow or @tsumugi.workflow"
        )

    def _checked_task(self, *args: Any, **options: Any) -> Any:
        if args:
            return self._checked(self._task, *args, **options)
        return partial(self._checked, self._task(**options))

    def _checked(self, make_task: Callable[..., Any], fun: Any, *args: Any, **options: Any) -> Any:
        inner = fun
        # Other decorators may stand between the two. `isinstance` would evaluate a lazy task.
        while type(inner) is FunctionType:
            inner = getattr(inner, "__wrapped__", None)
        if error := self._errors.get(id(inner)):
            raise FlowDefinitionError(error)
        return make_task(fun, *args, **options)
