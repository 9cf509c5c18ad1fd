"""The SQL stores keep the sizes of sets, also while processes of release 0.1.0 change them."""

# ruff: noqa: F811

import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from celery_tsumugi import StoreUnavailableError
from celery_tsumugi.model.transaction import (
    CLEAR_LIMIT,
    Add,
    Cell,
    Like,
    Member,
    Next,
    Range,
    Size,
    Transaction,
)
from celery_tsumugi.store.postgres import store as postgres
from tests.store.test_postgres import database  # noqa: F401
from tests.support.cluster import ROOT, unique
from tests.support.servers import eventually
from tests.support.stores import OpenStore

OLD = ROOT / "tests" / "upgrade" / "0.1.0"
TALLIES = "SELECT key, value FROM tsumugi_cells WHERE field = '#members'"


def put(store, names, score=1, key="s"):
    store.transact(Transaction(members={Member(key, str(name)): score for name in names}))


def guarded_size(store, key="s"):
    """Asks as a lane does, in a guard of a commit that writes."""
    return store.transact(Transaction({Size(key): -1}, cells={Cell("h", "a"): None})).values[0]


def test_the_size_of_a_large_set_follows_every_kind_of_write(opened):
    store, chance = opened.store, random.Random(0)
    put(store, range(100))
    for _ in range(40):
        scores = None, None, 5, Next(), Like("other")
        members = {Member("s", str(chance.randrange(130))): chance.choice(scores) for _ in "abcde"}
        alarm = Add(chance.choice([-1, 1]), alarm=Member("s", str(chance.randrange(130))))
        reads = [Range("s", 999), Size("s"), Size("s", 0, 70), Size("s", 200, 300)]
        change = Transaction(members=members, counters={Cell("h", "n"): alarm}, reads=reads)
        found, *sizes = store.transact(change).values
        assert [*sizes, guarded_size(store)] == [len(found), min(len(found), 70), 200, len(found)]
    put(store, range(130), None)
    assert (guarded_size(store), opened.keys()) == (0, {"h"})


def test_the_size_of_a_set_that_is_cleared_in_pieces(opened):
    store = opened.store
    put(store, range(CLEAR_LIMIT + 100))
    while size := guarded_size(store):
        assert size == len(store.transact(Transaction(reads=[Range("s", 9999)])).values[0])
        store.transact(Transaction(clears=["s"]))
    assert opened.keys() == set()


def test_writers_of_two_tallied_sets_neither_deadlock_nor_lose_count(database):
    store = database.store()
    for key in "st":
        put(store, range(100), key=key)
        guarded_size(store, key)

    def add(number):
        order = "st" if number % 2 else "ts"
        store.transact(Transaction(members={Member(key, f"new{number}"): 1 for key in order}))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add, range(150)))
    assert sorted(database.sql(TALLIES)) == [("ns:s", "250"), ("ns:t", "250")]


@pytest.fixture
def old_store(database, monkeypatch):
    """Sends the same plans as release 0.1.0 does, to the functions which that has made."""
    database.sql((OLD / "postgres" / "schema.sql").read_text())
    store = database.store()
    with monkeypatch.context() as patch:
        patch.setattr(postgres, "_MAY_UPGRADE", "SELECT false")
        put(store, range(100))
    assert (guarded_size(store), database.sql(TALLIES)) == (100, [])
    return store


def test_old_processes_keep_a_tally_once_a_new_one_has_been_there(database, old_store):
    assert guarded_size(database.store()) == 100
    put(old_store, range(90, 120))
    put(old_store, range(5), None)
    assert database.sql(TALLIES) == [("ns:s", "115")]


def test_a_call_that_began_with_the_old_functions_is_undone(database, old_store):
    change = Transaction(members={Member("s", "late"): 1})
    with ThreadPoolExecutor(1) as pool, psycopg.connect(database.dsn) as holder:
        # It waits at its first lock, before it has the one of the set.
        change.cells = {Cell(f"h{number}", "a"): None for number in range(200)}
        first = old_store._locks(change)[0][0]
        holder.execute("SELECT pg_advisory_xact_lock(1953721703, %s)", [first])
        call = pool.submit(old_store.transact, change)
        eventually(lambda: database.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        assert guarded_size(database.store()) == 100
    with pytest.raises(StoreUnavailableError, match="upgraded"):
        call.result()
    assert old_store.transact(change).committed
    assert database.sql(TALLIES) == [("ns:s", "101")]


def test_tallies_are_dropped_if_the_old_functions_have_been_back(database, old_store):
    guarded_size(database.store())
    functions = (OLD / "postgres" / "schema.sql").read_text().partition("CREATE TABLE")[0]
    database.sql(functions.replace("CREATE FUNCTION", "CREATE OR REPLACE FUNCTION"))
    put(old_store, range(150))
    assert guarded_size(database.store()) == 150


def test_a_role_that_may_not_replace_the_functions_uses_them(database, old_store):
    role = f"role_{unique()}"
    database.sql(f"CREATE ROLE {role} LOGIN; GRANT ALL ON tsumugi_cells, tsumugi_members TO {role}")
    store = database.store(database.url.replace("test@", f"{role}@"))
    assert (guarded_size(store), database.sql(TALLIES)) == (100, [])
    guarded_size(database.store())
    put(store, ["one more"])
    assert database.sql(TALLIES) == [("ns:s", "101")]


@pytest.mark.parametrize("recursive", [0, 1])
def test_an_old_sqlite_file_gets_sizes_that_old_processes_keep(tmp_path, recursive):
    path = tmp_path / "store.sqlite"
    old = sqlite3.connect(path, isolation_level=None)
    with closing(old), closing(OpenStore(f"db+sqlite:///{path}", "ns").store) as store:
        old.executescript((OLD / "sqlite" / "schema.sql").read_text())
        old.execute(f"PRAGMA recursive_triggers = {recursive}")
        place = "INSERT OR REPLACE INTO tsumugi_members VALUES ('ns:s', ?, 1)"
        old.executemany(place, "abc")
        assert guarded_size(store) == 3
        old.executemany(place, "cde")
        old.execute("DELETE FROM tsumugi_members WHERE name = 'a'")
        assert guarded_size(store) == 4
