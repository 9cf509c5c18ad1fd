"""Wires the store, the publisher and the scheduler of one process, at their first use.

`Tsumugi` has a `ClusterRuntime`, which works through the app's store and broker. Eager runs and the
test helpers use the `LocalRuntime` of `eager` instead.
"""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

from celery import Celery, Task

from celery_tsumugi import compat, signals, telemetry
from celery_tsumugi.backends.opening import open_store
from celery_tsumugi.broker.publisher import CeleryPublisher
from celery_tsumugi.codec.values import Stored
from celery_tsumugi.definition.callbacks import RegistryDefinitions
from celery_tsumugi.definition.canvas import result_trees
from celery_tsumugi.definition.registry import Registry
from celery_tsumugi.engine.cluster import workers
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.errors import ConfigurationError
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.jobs import Launch
from celery_tsumugi.model.messages import LOG, Notice
from celery_tsumugi.model.transaction import Reply, Transaction
from celery_tsumugi.scheduler.core import Scheduler
from celery_tsumugi.scheduler.retries import no_retries
from celery_tsumugi.scheduler.session import Session

T = TypeVar("T")

logger = logging.getLogger("celery_tsumugi")
_PREFIXES = "global_keyprefix", "queue_name_prefix"


def broker_of(app: Celery) -> str:
    """Describes the app's broker. It leaves out the host name, since one server has many."""
    connection = app.connection_for_write()
    kind = connection.get_transport_cls().driver_type
    place = str(connection.virtual_host or "").strip("/")
    if kind == "sql":
        place = PurePath(urlsplit(connection.hostname).path).name
    elif kind == "redis":
        place = place or "0"
    options = connection.transport_options
    prefixes = (f" with {name} {options[name]!r}" for name in _PREFIXES if options.get(name))
    return f"{kind} /{place}{''.join(prefixes)}"


@dataclass(eq=False)
class AdmittedScheduler(Scheduler):
    """Keeps a process from writing to a namespace that belongs to another installation.

    It checks the broker before its first write, which may come long after the process began.
    """

    # The broker's description, or None once it has been checked.
    broker: str | None = None

    def transact(self, transaction: Transaction) -> Reply:
        if self.broker and transaction.writes:
            self.admit()
        return super().transact(transaction)

    def admit(self) -> None:
        if broker := self.broker:
            self._unchecked().commit(partial(workers.admit_broker, broker=broker), no_retries)
            self.broker = None

    def move_to(self, broker: str) -> None:
        self._unchecked().commit(partial(workers.move_broker, broker=broker))

    def _unchecked(self) -> Session:
        return Session(replace(self, broker=None))


def announce(notice: Notice) -> None:
    if notice.signal == LOG:
        _log_failure(**notice.details)
    elif (signal := getattr(signals, notice.signal)).receivers:
        signal.send(sender=notice.flow, **notice.details)
    if metrics := telemetry.metrics():
        metrics.count(notice)


def _log_failure(run_id: str, place: str, failure: Failure, cause: BaseException | None) -> None:
    line = " ".join(failure.summary.split())
    logger.error("Run %s, %s: %s", run_id, place, line, exc_info=cause)


class _TracedDefinitions(RegistryDefinitions):
    def launch(self, flow: str, value: Stored) -> Launch:
        """A schedule's run begins a trace. A subflow goes on to take its parent's headers."""
        launch, tracing = super().launch(flow, value), telemetry.tracing()
        return launch._replace(headers=tracing.new_trace(flow)) if tracing else launch


class Runtime(ABC):
    # False where tasks run in the caller's own process, whose signals and connections are not ours.
    has_workers = False

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.definitions: RegistryDefinitions = _TracedDefinitions(registry)
        self._scheduler: Scheduler | None = None
        self._opening = threading.Lock()

    @abstractmethod
    def _open(self) -> Scheduler: ...

    @property
    def scheduler(self) -> Scheduler:
        if self._scheduler is None:
            with self._opening:
                self._scheduler = self._scheduler or self._open()
        return self._scheduler

    def read(self, rule: Callable[[Draft], T]) -> T:
        return Session(self.scheduler).commit(rule)

    def change(self, rule: Callable[[Draft], T]) -> T:
        """Commits a rule for a caller who is waiting, so long work is left to the workers."""
        session = Session(self.scheduler)
        value = session.commit(rule)
        session.follow_up()
        return value

    def async_result(self, ids: str, *, is_resumed: bool) -> Any:
        """Makes Celery's result object from a stored tree of ids."""
        app = self.registry.app
        # The app's backend may have heard of a failure that the resume has undone, and would hand
        # that to the next result of its id. With rpc, a second one would take the first's replies.
        # And before 5.7, two results of one id on one backend end each other's subscription.
        is_apart = is_resumed or compat.is_awaited(app.backend, result_trees.ids_in(ids))
        if is_apart and app.backend.persistent:
            backend = compat.new_backend(app)
            group = type("GroupResult", (app.GroupResult,), {"backend": backend})
            return result_trees.load(ids, partial(app.AsyncResult, backend=backend), group)
        return result_trees.load(ids, app.AsyncResult, app.GroupResult)

    def close(self) -> None:
        if self._scheduler:
            self._scheduler.store.close()


class ClusterRuntime(Runtime):
    has_workers = True

    def __init__(self, registry: Registry, prepare_task: Callable[[Task], None]) -> None:
        super().__init__(registry)
        self._publisher = CeleryPublisher(registry, self.read, prepare_task)

    def admit(self) -> None:
        """Raises `ConfigurationError` if the namespace has another broker."""
        cast(AdmittedScheduler, self.scheduler).admit()

    def move_broker(self) -> None:
        cast(AdmittedScheduler, self.scheduler).move_to(broker_of(self.registry.app))

    def close(self) -> None:
        super().close()
        self._publisher.close()

    def _open(self) -> Scheduler:
        app, settings = self.registry.app, self.registry.settings
        if app.conf.task_protocol != 2:
            raise ConfigurationError("celery-tsumugi needs task_protocol = 2, Celery's default")
        parts = self._publisher, self.definitions, settings, self._announce
        return AdmittedScheduler(open_store(app, settings), *parts, broker=broker_of(app))

    def _announce(self, notice: Notice) -> None:
        announce(notice)
        self._publisher.on_notice(notice)
