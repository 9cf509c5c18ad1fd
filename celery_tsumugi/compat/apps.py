"""Reads and patches a Celery app, without finalizing it."""

import re
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from celery import Celery, Task, current_app
from celery.app import routes, utils

from celery_tsumugi.compat.functions import Function


def running_app() -> Celery:
    """``current_app`` is a proxy, which cannot be compared by identity."""
    return current_app._get_current_object()


def registered_tasks(app: Celery) -> dict[str, Task]:
    """``app.tasks`` would finalize the app, which may not be configured yet."""
    tasks: dict[str, Task] = app._tasks
    return tasks


def check_task_functions(app: Celery, check: Callable[[Any], None]) -> None:
    """Shows ``check`` each function that is to become a task. Celery has no hook that can refuse.

    ``@app.task`` is checked at once. ``@shared_task`` reaches an app only when that is finalized.
    """
    task = app.task

    def checked(make_task: Function, fun: Any, *args: Any, **options: Any) -> Any:
        check(fun)
        return make_task(fun, *args, **options)

    def checked_task(*args: Any, **options: Any) -> Any:
        return checked(task, *args, **options) if args else partial(checked, task(**options))

    app.task = checked_task
    app._task_from_fun = partial(checked, app._task_from_fun)


def has_static_routes(app: Celery) -> bool:
    """Whether no router is a function of the user's. Celery tells only by the routers' class."""
    return all(type(router) is routes.MapRoute for router in app.amqp.router.routes)


def hide_setting(name: str) -> None:
    """Masks it in ``celery report`` and ``inspect conf``, whose list of secrets is a constant."""
    if not utils.HIDDEN_SETTINGS.search(name):
        utils.HIDDEN_SETTINGS = re.compile(f"{utils.HIDDEN_SETTINGS.pattern}|{name}", re.IGNORECASE)


def wrap_send_task(wrap: Callable[[Function], Function]) -> None:
    """An ``apply_async`` override may drop any option and use any app. Only the class sees all."""
    Celery.send_task = wraps(Celery.send_task)(wrap(Celery.send_task))
