"""A Redis that is restricted, full, a replica or a cluster takes all of a commit, or none."""

from dataclasses import replace

import pytest
import redis

from celery_tsumugi import ConfigurationError, StoreRefusedError, StoreUnavailableError
from celery_tsumugi.model.transaction import (
    Add,
    Cell,
    Exists,
    Like,
    Member,
    Next,
    Range,
    Size,
    Transaction,
)
from celery_tsumugi.store.redis.store import is_from_replica, translate
from tests.support.servers import Redis, Twemproxy, eventually, free_port
from tests.support.stores import OpenStore

PREFIX = "tsumugi:{ns}:"
A = Cell("cells", "a")
# It uses every command that the script has.
EVERYTHING = Transaction(
    guards={A: None},
    clears=["cleared"],
    cells={A: "1", Cell("cells", "gone"): None},
    members={
        Member("set", "a"): 1,
        Member("set", "gone"): None,
        Member("next", "a"): Next(),
        Member("like", "a"): Like("source"),
    },
    counters={Cell("counters", "a"): Add(-1, 1, Member("alarm", "a"), 5)},
    notify=["channel"],
    reads=[Cell("read", "a"), Size("size"), Range("range", 5), Exists("exists")],
)
COMMANDS = (
    "evalsha time hget hmget hset hsetnx hincrby hdel unlink exists "
    "zadd zrem zscore zcard zrangebyscore zrevrangebyscore"
)
KEYS = "cells set next like source counters alarm read size range"


@pytest.fixture(scope="module")
def shared_server():
    with Redis() as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.client.execute_command("REPLICAOF NO ONE")
    shared_server.client.config_set("maxmemory", 0)
    shared_server.client.flushall()


def store_for(server, rules="~* &* +@all"):
    server.client.execute_command(f"ACL SETUSER app reset on >hunter2 {rules}")
    return OpenStore(server.url.replace("//", "//app:hunter2@"), "ns").store


def stored(server):
    return sorted({*server.client.keys()} - {f"{PREFIX}scratch"})


def test_a_user_with_no_channels_and_only_the_documented_commands_works(server):
    commands = "+@scripting +@hash +@sortedset +exists +unlink +time"
    store = store_for(server, f"~*tsumugi:* resetchannels {commands}")
    with store.listen("channel") as wait:
        assert store.transact(EVERYTHING).totals == [0]
        # It polls. Were it waiting for a notification, the test's own time limit would strike.
        for _ in range(3):
            wait(3600)
    assert len(server.client.keys()) == 6


@pytest.mark.parametrize("command", COMMANDS.split())
def test_a_user_who_lacks_one_command_is_refused_before_any_write(server, command):
    with pytest.raises(ConfigurationError, match=r"\+@scripting") as refused:
        store_for(server, f"~* &* +@all -{command}").transact(EVERYTHING)
    assert "hunter2" not in str(refused.value)
    assert stored(server) == []


@pytest.mark.parametrize("key", [*KEYS.split(), "cleared", "exists"])
def test_a_user_who_lacks_one_key_is_refused_before_any_write(server, key):
    others = {*KEYS.split(), "cleared", "exists", "scratch"} - {key}
    store = store_for(server, "&* +@all " + " ".join(f"~{PREFIX}{other}" for other in others))
    with pytest.raises(ConfigurationError, match="on all keys"):
        store.transact(EVERYTHING)
    assert stored(server) == []


def test_a_permission_that_is_taken_away_and_given_back(server):
    store = store_for(server)
    store.transact(Transaction())
    server.client.execute_command("ACL SETUSER app -@scripting")
    with pytest.raises(ConfigurationError):
        store.transact(EVERYTHING)
    server.client.execute_command("ACL SETUSER app +@scripting")
    assert store.transact(EVERYTHING).committed


def test_a_wrong_password_is_no_outage(server):
    with pytest.raises(ConfigurationError, match="password") as refused:
        OpenStore(server.url.replace("//", "//nobody:hunter2@")).store.transact(Transaction())
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize("key", KEYS.split())
def test_a_key_of_another_type_is_named_before_any_write(server, key):
    server.client.set(PREFIX + key, "foreign")
    with pytest.raises(StoreRefusedError, match=f"{key}' holds"):
        store_for(server).transact(EVERYTHING)
    assert stored(server) == [PREFIX + key]


@pytest.mark.parametrize("text", ["x", "1.5", "01", "-0", "", "-9223372036854775808"])
def test_a_counter_that_cannot_count_is_named_before_any_write(server, text):
    server.client.hset(f"{PREFIX}counters", "a", text)
    with pytest.raises(StoreRefusedError, match="counters' holds"):
        store_for(server).transact(EVERYTHING)
    assert stored(server) == [f"{PREFIX}counters"]


def test_a_score_that_is_no_number_is_refused_before_any_write(server):
    with pytest.raises(StoreRefusedError, match="NaN"):
        store_for(server).transact(replace(EVERYTHING, members={Member("s", "m"): float("nan")}))
    assert stored(server) == []


def test_a_full_server_takes_only_what_frees_space(server):
    store = store_for(server)
    server.client.config_set("maxmemory", 1)
    growing = Transaction(cells={A: "1"}, members={Member("set", "a"): 1}, reads=[A])
    with pytest.raises(StoreUnavailableError, match="maxmemory"):
        store.transact(growing)
    assert stored(server) == []
    assert store.transact(replace(growing, frees_space=True)).values == ["1"]
    assert store.transact(Transaction(clears=["cells", "set"])).committed
    assert server.client.keys() == []


def test_a_replica_is_an_outage(server):
    store = store_for(server)
    with Redis() as master:
        server.client.replicaof("127.0.0.1", master.port)
        with pytest.raises(StoreUnavailableError, match="read only"):
            store.transact(EVERYTHING)


@pytest.mark.parametrize(
    ("inner", "kind"),
    [
        ("-OOM command not allowed when used memory > 'maxmemory'.", StoreUnavailableError),
        ("-READONLY You can't write against a read only replica.", StoreUnavailableError),
        ("-NOREPLICAS Not enough good replicas to write.", StoreUnavailableError),
        ("The user executing the script can't run this command", ConfigurationError),
        ("Wrong number of args calling Redis command From Lua script", StoreRefusedError),
    ],
)
def test_errors_in_the_wrapping_of_redis_6(inner, kind):
    error = redis.ResponseError(f"Error running script (call to f_0a): @user_script:9: {inner}")
    assert type(translate(error)) is kind
    assert is_from_replica(error) == ("replica." in inner)


def test_a_cluster_serves_at_the_node_that_has_the_keys_and_names_it_at_any_other():
    bus, other_bus = free_port(), free_port()
    clustered = "--cluster-enabled", "yes", "--cluster-port"
    with Redis(*clustered, bus) as owner, Redis(*clustered, other_bus) as other:
        with pytest.raises(StoreUnavailableError, match="not served"):
            OpenStore(owner.url, "ns").store.transact(Transaction())
        owner.client.execute_command("CLUSTER ADDSLOTSRANGE 0 16383")
        owner.client.execute_command("CLUSTER MEET", "127.0.0.1", other.port, other_bus)
        for node in owner, other:
            eventually(lambda node=node: node.client.cluster("info")["cluster_state"] == "ok")
        for transaction in Transaction(), EVERYTHING:
            with pytest.raises(ConfigurationError, match=rf"cluster.*127.0.0.1:{owner.port}"):
                OpenStore(other.url, "ns").store.transact(transaction)
            assert OpenStore(owner.url, "ns").store.transact(transaction).committed
        assert (len(owner.client.keys()), other.client.keys()) == (6, [])


def test_a_proxy_that_routes_by_key_puts_a_namespace_on_one_server():
    with Redis() as first, Redis() as second, Twemproxy(first, second) as proxy:
        store = OpenStore(proxy.url, "ns").store
        with store.listen("channel") as wait:
            assert store.transact(EVERYTHING).committed
            for _ in range(3):
                wait(3600)
        assert store.transact(Transaction(reads=[A])).values == ["1"]
        assert store.describe()[1]["maxmemory-policy"] == "noeviction"
        assert {first.client.dbsize(), second.client.dbsize()} == {0, 6}
