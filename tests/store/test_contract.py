"""One contract for every store."""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_tsumugi.model.transaction import (
    BAND,
    CLEAR_LIMIT,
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
from celery_tsumugi.store.memory import MemoryStore
from tests.support.stores import OpenStore

A, B = Cell("h", "a"), Cell("h", "b")
M, N = Member("s", "m"), Member("s", "n")


@pytest.fixture
def store(opened):
    return opened.store


def commit(store, **parts):
    return store.transact(Transaction(**parts))


def read(store, *reads):
    return commit(store, reads=list(reads)).values


def test_absent_things_read_as_nothing(store):
    assert read(store, A, M, Size("s"), Range("s", 5), Exists("h")) == [None, None, 0, [], False]


def test_reads_see_the_writes_of_their_own_transaction(store):
    reply = commit(store, cells={A: "1"}, members={M: 2.5}, reads=[A, M, Exists("h"), Exists("s")])
    assert reply.committed
    assert reply.values == ["1", 2.5, True, True]


def test_a_transaction_may_be_wider_than_luas_stack(store):
    cells = {Cell("h", str(n)): str(n) if n % 7 else None for n in range(9001)}
    members = {Member("s", str(n)): n for n in range(4501)}
    reply = commit(store, cells=cells, members=members, reads=[*cells, Size("s"), A])
    assert reply.values == [*cells.values(), 4501, None]


def test_now_is_the_time(store):
    before = time.time()
    assert before - 0.001 <= commit(store).now <= time.time() + 0.001


@pytest.mark.parametrize(
    "guard", [{A: "other"}, {A: None}, {B: ""}, {M: 2.0}, {M: None}, {N: 0}, {Size("s"): 0}]
)
def test_a_failed_guard_stops_all_writes_and_gives_the_truth(store, guard):
    commit(store, cells={A: "1"}, members={M: 1.0})
    truth = read(store, *guard)
    reply = commit(
        store, guards=guard, clears=["s"], cells={A: "2"}, members={N: 1}, counters={B: Add(1)}
    )
    assert (reply.committed, reply.values) == (False, truth)
    assert read(store, A, B, M, N) == ["1", None, 1.0, None]


def test_guards_that_hold_let_it_through(store):
    commit(store, cells={A: ""}, members={M: 1767225600.123456})
    guards = {A: "", B: None, M: 1767225600.123456, N: None, Size("s"): 1, Size("s", 5, 6): 5}
    assert commit(store, guards=guards, cells={A: None}, members={M: None}).committed
    assert read(store, Exists("h"), Exists("s")) == [False, False]


@pytest.mark.parametrize(
    "text", ["", "null", "é紬🙂", "'; --", '"\\u0000"', "%s {x} *", "x" * 2**21], ids=len
)
def test_text_stays_text(store, text):
    name = text[:150] + "!"
    cell, member = Cell(f"h{name}", name), Member(f"s{name}", text[:10_000])
    commit(store, cells={cell: text}, members={member: 1})
    assert read(store, cell, member, Range(member.key, 9)) == [text, 1, [(member.name, 1)]]
    assert commit(store, guards={cell: text, member: 1}, members={member: None}).committed


def test_ranges_exclude_their_start_and_include_their_end(store):
    commit(store, members={Member("s", f"m{n}"): n for n in range(6)})
    assert read(
        store, Range("s", 9, 1, 3), Range("s", 2), Range("s", 2, until=4, descending=True)
    ) == [
        [("m2", 2), ("m3", 3)],
        [("m0", 0), ("m1", 1)],
        [("m4", 4), ("m3", 3)],
    ]


def test_next_counts_within_its_band_even_at_the_highest_priority(store):
    top = -(2**21 - 1) * BAND
    commit(store, members={Member("s", "a"): Next(), Member("s", "b"): Next(top)})
    commit(
        store,
        members={
            Member("s", "c"): Next(top),
            Member("s", "d"): Next(),
            Member("t", "d"): Like("s"),
        },
    )
    assert read(store, Range("s", 9), Member("t", "d")) == [
        [("b", top + 1), ("c", top + 2), ("a", 1), ("d", 2)],
        2,
    ]


def test_a_counter_sets_its_alarm_at_zero(store):
    down = {A: Add(-1, start=2, alarm=M, alarm_at=7.5)}
    assert commit(store, counters=down, reads=[M])[2:] == ([None], [1])
    assert commit(store, members={M: None}, counters=down, reads=[M, A])[2:] == ([7.5, "0"], [0])


def test_clearing_takes_a_bounded_number_of_commits(store):
    count = CLEAR_LIMIT + 5
    for first in range(0, count, 500):
        numbers = map(str, range(first, min(first + 500, count)))
        pairs = [(Cell("h", n), Member("s", n)) for n in numbers]
        commit(store, cells={c: "x" for c, _ in pairs}, members={m: 0 for _, m in pairs})
    commit(store, cells={Cell("hh", "a"): "stays"})
    for _ in range(2):
        commit(store, clears=["h", "s"])
    assert read(store, Exists("h"), Exists("s"), Cell("hh", "a")) == [False, False, "stays"]


def test_one_of_many_wins_an_absent_cell_or_a_last_place(store):
    def race(number):
        cell, room = Cell(f"race{number // 8}", "f"), Size(f"lane{number // 8}", 1, 2)
        created = commit(store, guards={cell: None}, cells={cell: str(number)})
        entered = commit(store, guards={room: 1}, members={Member(room.key, str(number)): 0})
        commit(store, counters={A: Add(1)}, members={Member("order", str(number)): Next()})
        return created.committed, entered.committed

    with ThreadPoolExecutor(8) as pool:
        created, entered = zip(*pool.map(race, range(160)), strict=True)
    assert (sum(created), sum(entered)) == (20, 40)
    total, order = read(store, A, Range("order", 999))
    assert total == "160"
    assert [score for _, score in order] == list(range(1, 161))


def test_a_listener_does_not_wait_out_its_time(store):
    with store.listen("channel") as wait:
        wait(0.01)
        commit(store, notify=["channel"])
        # Were it deaf, the test's own time limit would strike.
        wait(3600)
    assert commit(store).committed


def test_listeners_in_a_row_each_hear_their_own_channel(store):
    for channel in "abba":
        with store.listen(channel) as wait:
            wait(0.01)
            commit(store, notify=[channel])
            wait(3600)
            commit(store, notify=[channel])
    assert commit(store).committed


@pytest.mark.parametrize("size", range(5))
def test_a_size_is_guarded_as_it_reads(store, size):
    commit(store, members={Member("s", str(n)): n for n in range(size)})
    held = [n for n in range(5) if commit(store, guards={Size("s", 1, 3): n}).committed]
    assert held == read(store, Size("s", 1, 3)) == [min(max(size, 1), 3)]


def test_namespaces_are_separate_and_closing_loses_nothing(opened):
    commit(opened.store, cells={A: "mine"})
    other = OpenStore(opened.url).store
    assert read(other, A) == [None]
    other.close()
    opened.store.close()
    assert read(opened.store, A) == ["mine"]


@pytest.mark.parametrize("seed", range(3))
def test_random_transactions_agree_with_memory(store, seed):
    chance, reference = random.Random(seed), MemoryStore()
    cells = [Cell(key, field) for key in "gh" for field in "ab"]
    members = [Member(key, name) for key in "st" for name in "mno"]
    questions = [*cells, *members, Size("s", 1, 2), Size("t")]
    everything = [*questions, Range("s", 2), Range("t", 9, -math.inf, 2, True), Exists("g")]
    for _ in range(150):
        guarded = chance.sample(questions, 2)
        truth = read(reference, *guarded)
        scores = [None, Next(), Like("t"), chance.randrange(4), chance.random()]
        transaction = Transaction(
            guards=dict(
                zip(guarded, truth if chance.random() < 0.8 else [None, None], strict=True)
            ),
            clears=chance.choice([[], [], [], ["g"], ["s"]]),
            cells={chance.choice(cells): chance.choice([None, "1", "5"])},
            members={m: chance.choice(scores) for m in chance.sample(members, 2)},
            counters={
                chance.choice(cells): Add(chance.randint(-3, 3), 2, chance.choice(members), 9)
            },
            reads=everything,
        )
        assert store.transact(transaction)._replace(now=0) == reference.transact(
            transaction
        )._replace(now=0)
