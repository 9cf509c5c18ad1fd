"""Keeps a process from writing to a namespace that belongs to another installation."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath
from urllib.parse import urlsplit

from celery import Celery

from celery_tsumugi.engine.cluster import brokers
from celery_tsumugi.model.transaction import Reply, Transaction
from celery_tsumugi.scheduler.core import Scheduler
from celery_tsumugi.scheduler.retries import no_retries
from celery_tsumugi.scheduler.session import Session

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
    """Checks the broker before its first write, which may come long after the process began."""

    # The broker's description, or None once it has been checked.
    broker: str | None = None

    def transact(self, transaction: Transaction) -> Reply:
        if self.broker and transaction.writes:
            self.admit()
        return super().transact(transaction)

    def admit(self) -> None:
        if broker := self.broker:
            self._unchecked().commit(partial(brokers.admit, broker=broker), no_retries)
            self.broker = None

    def move_to(self, broker: str) -> None:
        self._unchecked().commit(partial(brokers.move, broker=broker))

    def _unchecked(self) -> Session:
        return Session(replace(self, broker=None))
