"""Each kind of store, opened as an app would, with a way to see all that it holds."""

import sqlite3
from contextlib import closing

import psycopg
from celery import Celery

from celery_tsumugi.backends.opening import open_store
from celery_tsumugi.model.settings import Settings
from celery_tsumugi.store.memory import MemoryStore
from tests.support.cluster import unique

KINDS = ("memory", "redis", "sqlite", "postgres")
_ALL_KEYS = "SELECT key FROM tsumugi_cells UNION SELECT key FROM tsumugi_members"


class OpenStore:
    def __init__(self, url, namespace=None):
        self.url, self.namespace = url, namespace or unique()
        app = Celery(backend=url, set_as_current=False)
        self.store = open_store(app, Settings(namespace=self.namespace)) if url else MemoryStore()

    def keys(self):
        if not self.url:
            return {*self.store.cells, *self.store.sets}
        if self.url.startswith("redis"):
            prefix = f"tsumugi:{{{self.namespace}}}:"
            found = self.store.client.scan_iter(f"{prefix}*", count=10_000)
        else:
            prefix = f"{self.namespace}:"
            if "sqlite" in self.url:
                connection = sqlite3.connect(self.url.partition(":///")[2])
            else:
                connection = psycopg.connect("postgresql:" + self.url.partition(":")[2])
            with closing(connection):
                found = [key for (key,) in connection.execute(_ALL_KEYS)]
        return {key.removeprefix(prefix) for key in found if key.startswith(prefix)}
