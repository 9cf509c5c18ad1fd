"""PostgreSQL as production sets it up: served, or refused by the name of the setting."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from celery import Celery

from celery_tsumugi import ConfigurationError, StoreRefusedError, StoreUnavailableError
from celery_tsumugi.backends.opening import open_store
from celery_tsumugi.model.settings import Settings
from celery_tsumugi.model.transaction import Add, Cell, Transaction
from celery_tsumugi.store.forks import ForkGuard
from celery_tsumugi.store.postgres.connections import _Gate
from tests.support.cluster import unique
from tests.support.servers import PgBouncer, eventually
from tests.support.stores import OpenStore

A = Cell("h", "a")
TEXT = "é紬🙂 '; %s \\ $$"


class Database:
    def __init__(self, server, options=""):
        self.url = server.new_database(options)
        self.name = self.url.rpartition("/")[2]
        self.dsn = server.dsn(self.name)
        self.stores = []

    def sql(self, statement):
        with psycopg.connect(self.dsn, autocommit=True, client_encoding="utf8") as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def set(self, setting):
        self.sql(f"ALTER DATABASE {self.name} SET {setting}")

    def store(self, url=None):
        self.stores.append(OpenStore(f"db+{url or self.url}", "ns").store)
        return self.stores[-1]

    def close(self):
        for store in self.stores:
            store.close()


@pytest.fixture
def database(postgres_server):
    with closing(Database(postgres_server)) as database:
        yield database


def round_trip(store):
    return store.transact(Transaction(cells={A: TEXT}, reads=[A])).values == [TEXT]


def count_together(*stores):
    def count(number):
        store = stores[number % len(stores)]
        store.transact(Transaction(counters={A: Add(1)}))
        return store.transact(Transaction(reads=[A, A], may_cut=True)).values[0]

    with ThreadPoolExecutor(6) as pool:
        return max(map(int, pool.map(count, range(120))))


def test_behind_pgbouncer_nothing_stays_in_a_session(database, postgres_server):
    database.set("default_transaction_isolation = serializable")
    with PgBouncer(postgres_server) as bouncer:
        url = bouncer.in_front_of(database.url)
        store = database.store(url)
        with store.listen("channel") as wait:
            assert count_together(store, database.store(url)) == 120
            # It polls. Were it waiting for a notification, the test's time limit would strike.
            for _ in range(3):
                wait(3600)
            state = "SELECT name FROM pg_prepared_statements UNION SELECT pg_listening_channels()"
            with psycopg.connect(bouncer.in_front_of(database.dsn), autocommit=True) as other:
                assert [other.execute(state).fetchall() for _ in range(4)] == [[]] * 4


def prepared_by(store):
    return store._connections.execute("SELECT array_agg(statement) FROM pg_prepared_statements")[0]


def test_a_direct_connection_prepares_the_transaction_alone(database):
    store = database.store()
    for _ in range(10):
        assert round_trip(store)
        store.transact(Transaction(reads=[A, A], may_cut=True))
    assert prepared_by(store) == ["SELECT tsumugi_transact_1($1::jsonb)"]


def test_functions_that_are_dropped_under_a_prepared_statement_are_made_again(database):
    store = database.store()
    assert round_trip(store)
    database.sql("DROP FUNCTION tsumugi_transact_1, tsumugi_read_1")
    assert round_trip(store)


@pytest.mark.parametrize("is_prepared", [True, False])
def test_nothing_more_is_prepared_once_a_session_turns_out_to_be_shared(database, is_prepared):
    assert round_trip(database.store())
    store, add = database.store(), Transaction(counters={Cell("h", "count"): Add(1)})
    store.transact(Transaction()) if is_prepared else store.describe()
    # As if a pooler had put another session behind the connection.
    [(connection, _)] = store._connections._idle
    connection.pgconn.exec_(b"DEALLOCATE ALL" if is_prepared else b"PREPARE _pg3_0 AS SELECT 1")
    with pytest.raises(StoreUnavailableError, match="prepared statement"):
        store.transact(add)
    assert (store.transact(add).totals, prepared_by(store)) == ([1], None)
    listeners = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
    listeners += " AND query LIKE 'LISTEN%'"
    with store.listen("channel") as wait:
        wait(0.01)
        assert database.sql(listeners) == []


def test_psycopgs_own_option_turns_preparing_off(database):
    app = Celery(backend=f"db+{database.url}", set_as_current=False)
    app.conf.database_engine_options = {"connect_args": {"prepare_threshold": None}}
    with closing(open_store(app, Settings(namespace="ns"))) as store:
        assert round_trip(store)
        assert prepared_by(store) is None


def test_behind_pgbouncer_with_the_defaults(database, postgres_server):
    with PgBouncer(postgres_server) as bouncer:
        assert count_together(database.store(bouncer.in_front_of(database.url))) == 120


@pytest.mark.parametrize(
    "setting",
    [
        "default_transaction_isolation = 'repeatable read'",
        "client_encoding = LATIN1",
        "standard_conforming_strings = off",
        "search_path = elsewhere",
        "extra_float_digits = -10",
    ],
)
def test_settings_that_are_served(database, setting):
    database.sql("CREATE SCHEMA elsewhere")
    database.set(setting)
    assert count_together(database.store()) == 120
    assert round_trip(database.store())


@pytest.mark.parametrize("setting", ["default_transaction_read_only = on", "search_path = absent"])
@pytest.mark.parametrize("is_new", [True, False])
def test_settings_that_are_refused_until_they_are_mended(database, setting, is_new):
    assert is_new or round_trip(database.store())
    database.set(setting)
    store = database.store()
    with pytest.raises(ConfigurationError, match=setting.split()[0]):
        round_trip(store)
    database.dsn = database.dsn.replace(database.name, "postgres")
    database.sql(f"ALTER DATABASE {database.name} RESET ALL")
    assert round_trip(store)


def test_encodings(postgres_server):
    with closing(Database(postgres_server, "ENCODING SQL_ASCII TEMPLATE template0")) as database:
        assert round_trip(database.store())
    with (
        closing(Database(postgres_server, "ENCODING LATIN1 TEMPLATE template0")) as database,
        pytest.raises(ConfigurationError, match="encoding LATIN1"),
    ):
        database.store().transact(Transaction())


@pytest.mark.parametrize(
    ("old", "new"), [("test@", "absent:hunter2@"), ("/test_", "/absent_"), ("", "?absent=1")]
)
def test_a_url_that_the_server_refuses_is_no_outage(database, old, new):
    url = database.url.replace(old, new) if old else database.url + new
    with pytest.raises(ConfigurationError, match="absent") as refused:
        round_trip(database.store(url))
    assert "hunter2" not in str(refused.value)


def test_a_role_that_may_create_nothing_needs_only_the_first_functions(database):
    round_trip(database.store())
    functions = "SELECT proname FROM pg_proc WHERE proname LIKE 'tsumugi%' ORDER BY 1"
    assert database.sql(functions) == [("tsumugi_read_1",), ("tsumugi_transact_1",)]
    role = f"role_{unique()}"
    database.sql(f"CREATE ROLE {role} LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    store = database.store(database.url.replace("test@", f"{role}@"))
    with pytest.raises(ConfigurationError, match="full access"):
        round_trip(store)
    database.sql(f"GRANT ALL ON tsumugi_cells, tsumugi_members TO {role}")
    assert store.transact(Transaction(reads=[A, A], may_cut=True)).values == [TEXT, TEXT]


def test_a_change_that_can_never_succeed_is_no_outage_and_quotes_no_other_value(database):
    store = database.store()
    with pytest.raises(StoreRefusedError) as refused:
        store.transact(Transaction(cells={A: "hunter2\0"}))
    assert "hunter2" not in str(refused.value)
    assert round_trip(store)


def test_a_statement_timeout_makes_reads_smaller_and_stops_nothing(database):
    cells = {Cell("h", str(number)): str(number) for number in range(12)}
    database.store().transact(Transaction(cells=cells))
    # Each cell now takes 30 ms to read or write, and the one named "0" takes longer than all.
    role = f"role_{unique()}"
    database.sql(
        f"""CREATE ROLE {role} LOGIN; GRANT ALL ON tsumugi_cells, tsumugi_members TO {role};
        ALTER TABLE tsumugi_cells ENABLE ROW LEVEL SECURITY;
        CREATE POLICY slow ON tsumugi_cells
        USING (pg_sleep(CASE field WHEN '0' THEN 0.15 ELSE 0.01 END) IS NOT NULL);
        ALTER ROLE {role} SET statement_timeout = '100ms'"""
    )
    store = database.store(database.url.replace("test@", f"{role}@"))
    reads, found = list(cells), []
    while reads:
        values = store.transact(Transaction(reads=reads, may_cut=True)).values
        assert 0 < len(values) < len(cells)
        reads, found = reads[len(values) :], found + values
    assert found == list(cells.values())
    assert store.transact(Transaction(cells={Cell("h", "0"): "new"})).committed


def test_a_connection_that_the_server_closed_while_it_was_idle_is_no_outage(database, monkeypatch):
    monkeypatch.setattr("celery_tsumugi.store.postgres.connections._WARM", 0)
    store = database.store()
    round_trip(store)
    others = f"FROM pg_stat_activity WHERE datname = '{database.name}' AND pid <> pg_backend_pid()"
    database.sql(f"SELECT pg_terminate_backend(pid) {others}")
    eventually(lambda: not database.sql(f"SELECT 1 {others}"))
    assert round_trip(store)


def test_the_workers_own_threads_get_through_when_all_connections_are_taken(database):
    store = database.store()
    round_trip(store)
    waiting = f"""SELECT 1 FROM pg_stat_activity
        WHERE datname = '{database.name}' AND wait_event_type = 'Lock'"""
    with ThreadPoolExecutor(12) as pool, psycopg.connect(database.dsn) as holder:
        holder.execute("SELECT FROM tsumugi_cells FOR UPDATE")
        bodies = [pool.submit(round_trip, store) for _ in range(12)]
        eventually(lambda: len(database.sql(waiting)) == 8)
        with ForkGuard():
            assert store.transact(Transaction(reads=[A])).values == [TEXT]
        assert not any(body.done() for body in bodies)
    assert all(body.result() for body in bodies)


def test_whoever_leaves_the_gate_queues_behind_those_who_wait(monkeypatch):
    gate, order = _Gate(1), []

    def enter(name):
        gate.call(lambda: order.append(name))

    def stay_until_another_waits():
        threading.Thread(target=enter, args=["waiter"]).start()
        eventually(lambda: len(gate._queue) == 2)

    gate.call(stay_until_another_waits)
    enter("leaver")
    assert order == ["waiter", "leaver"]
    monkeypatch.setattr("celery_tsumugi.store.postgres.connections.TIMEOUT", 0.01)
    with pytest.raises(StoreUnavailableError, match="came free"):
        gate.call(lambda: enter("late"))
    enter("next")
