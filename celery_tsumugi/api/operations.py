"""The half of `Tsumugi` that operators use: finding runs, pausing, and the cluster's state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from reprlib import repr as brief
from types import MappingProxyType
from typing import Any, Unpack
from uuid import UUID

from celery import Celery

from celery_tsumugi.api import acting, finding, overview, summary
from celery_tsumugi.api.filters import RunFilters
from celery_tsumugi.api.flow import Flow, Workflow
from celery_tsumugi.api.readers import Detail, action_status
from celery_tsumugi.api.run import Run
from celery_tsumugi.api.run_reader import check_run_id
from celery_tsumugi.api.selection import Selection
from celery_tsumugi.api.status import (
    ActionStatus,
    FlowSummary,
    LimitStatus,
    RunPage,
    RunStatus,
    StoreStatus,
    WorkerStatus,
)
from celery_tsumugi.definition.registry import Registry, is_flow, is_signature
from celery_tsumugi.definition.runnable import Runnable, refusing
from celery_tsumugi.engine.canvas import plans
from celery_tsumugi.engine.limits import lanes
from celery_tsumugi.engine.runs import actions, lifecycle
from celery_tsumugi.errors import (
    FlowNotFoundError,
    InvalidInputError,
    RunNotFoundError,
)
from celery_tsumugi.model.names import check_count, suggestion
from celery_tsumugi.model.settings import Settings
from celery_tsumugi.runtime import ClusterRuntime, Runtime


class Operations(ABC):
    app: Celery
    _registry: Registry
    _cluster: ClusterRuntime
    _flows: dict[str, Flow[Any, Any] | Workflow[Any, Any]]

    @abstractmethod
    def _runtime(self) -> Runtime: ...

    @property
    def settings(self) -> Settings:
        return self._registry.settings

    @property
    def flows(self) -> Mapping[str, Flow[Any, Any] | Workflow[Any, Any]]:
        """The flows and workflows that this process has defined, by name."""
        return MappingProxyType(self._flows)

    # Finding.

    def run(self, run_id: str) -> Run[Any]:
        runtime = self._runtime()
        return Run(runtime, runtime.read(partial(lifecycle.existing, run_id=check_run_id(run_id))))

    def run_of(self, result: Any) -> Run[Any]:
        """Finds the run of a canvas by a result of one of its tasks or groups, or by that id."""
        runtime, task_id = self._runtime(), getattr(result, "id", result)
        if not isinstance(task_id, str | UUID):
            raise InvalidInputError(f"run_of takes a Celery result or its id, not {brief(result)}")
        if (record := runtime.read(partial(plans.run_of, task_id=str(task_id)))) is None:
            raise RunNotFoundError(
                f"no run is known by the task {brief(str(task_id))}: it is not of a durable canvas "
                "that was started on its own, or the run's keep time has passed. For a canvas that "
                "is a node, a child or a step, use the id of its run."
            )
        return Run(runtime, record)

    def runs(
        self,
        *,
        limit: int = 50,
        before: str | None = None,
        detail: Detail = "own",
        **filters: Unpack[RunFilters],
    ) -> list[RunStatus]:
        """A page of runs, newest first. For the next, pass the last one's id as ``before``."""
        return finding.page(self._runtime(), dict(filters), limit, before, detail, math.inf).runs

    def page_of_runs(
        self,
        *,
        limit: int = 50,
        before: str | None = None,
        detail: Detail = "own",
        **filters: Unpack[RunFilters],
    ) -> RunPage:
        """As `runs`, but it reads a bounded amount even where few runs match."""
        return finding.page(self._runtime(), dict(filters), limit, before, detail)

    def select(self, *, as_of: datetime | None = None, **filters: Unpack[RunFilters]) -> Selection:
        """All root runs that match, and have not changed since ``as_of``, by default now."""
        return Selection(self._runtime(), filters, as_of)

    def summary(self) -> list[FlowSummary]:
        """For each flow and workflow, and each task or canvas with unfinished or failed runs."""
        return summary.summary(self._runtime())

    def actions(self, limit: int = 100) -> list[ActionStatus]:
        """The named actions that no run keeps, such as deletions and pauses, newest first."""
        with refusing(InvalidInputError):
            check_count(limit, "limit", most=actions.MAX_IN_RING)
        found = self._runtime().read(partial(actions.latest_in_ring, limit=limit))
        return list(map(action_status, found))

    # Operating.

    def pause(self, name: Any) -> bool:
        """No node of this task or workflow starts until `unpause`. False if it was paused."""
        task = self._pausable(name)
        rule = partial(lanes.begin_pause, task=task)
        return acting.change(self._runtime(), acting.action("pause", task), rule)

    def unpause(self, name: Any, *, if_revision: str | None = None) -> bool:
        """Ends the pause. Returns False if there is none, or it has another revision."""
        task = self._pausable(name)
        rule = partial(lanes.end_pause, task=task, if_revision=if_revision)
        return acting.change(self._runtime(), acting.action("unpause", task), rule)

    def paused(self) -> list[str]:
        return list(self.pause_revisions())

    def pause_revisions(self) -> dict[str, str]:
        """Maps each paused name to the revision of its pause, which a later pause will not have."""
        return self._runtime().read(overview.pause_revisions)

    def limits(self) -> list[LimitStatus]:
        return self._runtime().read(partial(overview.limit_statuses, registry=self._registry))

    def workers(self) -> list[WorkerStatus]:
        """The live workers: those whose lease has not expired."""
        return self._runtime().read(overview.worker_statuses)

    def move_broker(self) -> None:
        """Ties the namespace to this app's broker. The old broker's workers must have stopped."""
        self._cluster.move_broker()
        action = acting.action("move_broker", self._registry.settings.namespace)
        acting.change(self._cluster, action, lambda draft: None)

    def store_status(self) -> StoreStatus:
        """Asks the server, and so raises `StoreUnavailableError` during an outage."""
        return StoreStatus(*self._runtime().scheduler.store.describe())

    def queues(self, flow: Runnable[Any, Any]) -> dict[str, str | None]:
        """For each node that runs a task, its queue; None where that depends on the input."""
        return overview.queues(self._registry, flow)

    def _pausable(self, target: Any) -> str:
        """Returns the target's name. An unknown one is refused, since it would pause nothing."""
        with refusing(InvalidInputError):
            self._registry.check_target(target)
            if is_signature(target):
                raise ValueError("give the task itself, not a signature")
        name = self._registry.name_of(target)
        known = {*self.app.tasks, *filter(self._registry.workflow, self._flows)}
        if name not in known:
            if is_flow(self._flows.get(name)):
                raise InvalidInputError(f"{name!r} is a flow; pause its tasks, or a workflow")
            known.update(self.paused(), *(worker.tasks for worker in self.workers()))
            nodes = (node for flow in self._flows.values() for node in flow.shape.nodes)
            known.update(n.task for n in nodes if n.task and not is_flow(self._flows.get(n.task)))
        if name not in known:
            users = (each for each in known if not each.startswith(("celery.", "tsumugi.")))
            raise FlowNotFoundError(f"no task or workflow {name!r}{suggestion(name, users)}")
        return name
