"""The SQL stores work with the drivers, and the driver options, that a project brings along."""

import sqlite3
import sys
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest

from celery_tsumugi.model.transaction import Cell, Transaction
from celery_tsumugi.store.postgres.connections import Connections
from celery_tsumugi.store.sqlite import SQLiteStore


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sqlite3 has no such option")
@pytest.mark.parametrize("autocommit", [True, False])
def test_sqlite_commits_whatever_autocommit_is(tmp_path, autocommit):
    connect = partial(sqlite3.connect, tmp_path / "store.db", autocommit=autocommit)
    cell = Cell("key", "field")
    with closing(SQLiteStore(connect, "")) as writer, closing(SQLiteStore(connect, "")) as reader:
        writer.transact(Transaction(cells={cell: "1"}))
        assert reader.transact(Transaction(reads=[cell])).values == ["1"]


def test_a_psycopg_that_cannot_wait_with_a_timeout_is_polled():
    class Connection:
        def notifies(self):
            """As in psycopg 3.1."""

    driver = SimpleNamespace(__name__="psycopg", Connection=Connection, Error=OSError)
    connects = []
    with Connections(driver, lambda: connects.append(1)).listen("channel") as wait:
        wait(3600)
    assert not connects
