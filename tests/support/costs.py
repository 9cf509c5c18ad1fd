"""What some work costs, as the store's server counts it. Nothing here is timed.

def work(rig, size): ...

assert growth(partial(on_redis, redis_server), work, 200).written < LINEAR
"""

import sqlite3
from contextlib import closing
from typing import NamedTuple

import psycopg

from celery_tsumugi.model.transaction import Transaction
from celery_tsumugi.store.sqlite import SQLiteStore
from tests.support.rig import Clock, ClockedStore, Rig
from tests.support.servers import eventually
from tests.support.stores import OpenStore

# Ten times the work must cost less than this many times as much.
LINEAR = 15

_OTHERS = """SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend'
    AND pid <> pg_backend_pid()"""
_ROWS = """SELECT (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes)
    + (SELECT sum(seq_tup_read) FROM pg_stat_user_tables)"""


class RedisCost(NamedTuple):
    calls: float
    # Bytes, from the server and to it.
    read: float
    written: float


class PostgresCost(NamedTuple):
    # The entries of indexes and tables that scans have met.
    rows: float


class SQLiteCost(NamedTuple):
    # Of its virtual machine, in hundreds.
    instructions: float


def on_redis(server, work):
    """Calls ``work(rig)`` on an empty namespace. Nobody else may use the server meanwhile."""
    with closing(OpenStore(server.url).store) as store:
        rig = _ready(store)
        server.client.config_resetstat()
        work(rig)
        stats = server.client.info("stats")
        calls = server.client.info("commandstats")["cmdstat_evalsha"]["calls"]
    return RedisCost(calls, stats["total_net_output_bytes"], stats["total_net_input_bytes"])


def on_postgres(server, work):
    """Calls ``work(rig)`` on a new database."""
    url = server.new_database()
    with closing(OpenStore("db+" + url).store) as store:
        work(_ready(store))
    with psycopg.connect("postgresql:" + url.partition(":")[2], autocommit=True) as connection:
        # A backend may keep its counts to itself until it ends.
        eventually(lambda: connection.execute(_OTHERS).fetchone() == (0,))
        return PostgresCost(int(connection.execute(_ROWS).fetchone()[0]))


def on_sqlite(work):
    """Calls ``work(rig)`` on a new database."""
    ticks = []
    connection = sqlite3.connect(":memory:")
    connection.set_progress_handler(lambda: ticks.append(None), 100)
    with closing(SQLiteStore(lambda: connection, "")) as store:
        work(_ready(store))
    return SQLiteCost(len(ticks))


def growth(measure, work, size):
    """How many times each count grows from ``work(rig, size)`` to ten times that size."""
    small = measure(lambda rig: work(rig, size))
    large = measure(lambda rig: work(rig, 10 * size))
    return type(small)(*(after / before for before, after in zip(small, large, strict=True)))


def _ready(store):
    """The first call installs the script or the schema, which is no part of the work."""
    store.transact(Transaction())
    return Rig(ClockedStore(store, Clock()))
