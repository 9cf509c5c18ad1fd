"""Asks Celery's router where a node's messages go."""

from collections.abc import Callable
from functools import cached_property

from celery import Celery, Task

from celery_tsumugi import compat
from celery_tsumugi.model.args import Args

_ROUTES_KEPT = 1000


class Routes:
    def __init__(self, app: Celery, find_task: Callable[[str], Task | None]) -> None:
        self._app = app
        self._find_task = find_task
        self._known: dict[tuple[str, str | None], str] = {}

    @cached_property
    def are_static(self) -> bool:
        """No router is a function of the user's."""
        return compat.has_static_routes(self._app)

    def queue_of(self, name: str, arguments: Args[...], queue: str | None) -> str:
        """The queue's name, or nothing for a route that names only an exchange."""
        if (found := self._known.get((name, queue))) is not None:
            return found
        task = self._find_task(name)
        options = compat.exec_options(task) if task else {}
        if queue:
            options["queue"] = queue
        route = self._app.amqp.router.route(options, name, arguments.args, arguments.kwargs, task)
        found = str(route["queue"].name) if route.get("queue") else ""
        if task and self.are_static and len(self._known) < _ROUTES_KEPT:
            self._known[name, queue] = found
        return found
