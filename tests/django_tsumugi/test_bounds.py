"""Pages read a bounded amount, however much the store holds."""

from types import SimpleNamespace

import pytest
from celery import chain, chord
from django.test import Client

from celery_tsumugi.model import keys
from celery_tsumugi.model.transaction import Member
from tests.django_tsumugi.shop import ADMIN, RUNS, TOKEN, next_page, text_of

MANY = 100_000
# What a list read before it showed tags and what each run waits for. It must not read more.
PLAIN, SIFTED = 663, 2040


@pytest.fixture
def cost(shop, operator, monkeypatch):
    """Opens a page, and gives it with the number of cells and members that the store returned."""
    store, tally = shop.rig.store.inner, SimpleNamespace(items=0)
    read = store.read

    def counted(question):
        answer = read(question)
        tally.items += len(answer) if isinstance(answer, list) else 1
        return answer

    monkeypatch.setattr(store, "read", counted)

    def measure(path):
        tally.items = 0
        client = operator if path.startswith(ADMIN) else Client()
        page = client.get(path, headers={"Authorization": f"Bearer {TOKEN}"})
        assert page.status_code == 200
        print(f"{tally.items} items for {path}")
        return page, tally.items

    return measure


def test_the_list_of_100_000_runs(shop, cost):
    # Copies of one real run, since starting them all would take a minute.
    store, model = shop.rig.store.inner, shop.remind.start(id=0, group="g")
    record = store.cells[keys.run(model.id).key]
    indexes = [keys.index(f, s) for f in (None, "remind") for s in (None, "RUNNING")]
    for number in range(1, MANY):
        store.cells[keys.run(f"remind:{number}").key] = record
        for index in *indexes, keys.group_index("g"):
            store.place(Member(index, f"remind:{number}"), number + 1)

    for query in "", "?flow=remind&state=RUNNING", "?group=g", "?before=remind:50000":
        page, items = cost(RUNS + query)
        assert page.text.count('name="run"') == 50
        assert items <= PLAIN, query
    assert "remind:77777" in text_of(cost(f"{RUNS}?q=77777")[0])
    page, items = cost(f"{RUNS}?q=nowhere")
    assert "has looked at 10,000 runs" in text_of(page)
    assert items < 11_000
    assert cost(f"{ADMIN}overview/")[1] < 13_000
    assert cost("/api/runs")[1] <= PLAIN

    # No index serves this pair, so the page sifts for a while and then offers to go on.
    for number in range(5000):
        store.place(Member(keys.index(None, "FAILED"), f"other:{number}"), number + 1)
    page, items = cost(f"{RUNS}?group=g&state=FAILED")
    assert "older ones may match" in text_of(page)
    assert items <= SIFTED
    assert next_page(cost(next_page(page))[0]) != next_page(page)
    assert cost("/api/runs?group=g&state=FAILED")[1] <= SIFTED


def test_a_list_of_long_flows_reads_only_the_nodes_that_wait(shop, cost):
    @shop.rig.flow
    def long(f):
        node = f.node("skipped", shop.rig.echo, when=lambda i, d: False)
        node = f.wait_for_event("go")
        for number in range(30):
            node = f.node(number, shop.rig.echo, after=[node])

    runs = [long.start() for _ in range(51)]
    shop.rig.drain()
    page, items = cost(RUNS)
    assert text_of(page).count("Waits for the event 'go'") == 50
    assert items <= PLAIN
    assert shop.tsumugi.runs(limit=1) == [runs[-1].status(detail="own")]


def test_a_sifted_list_misses_no_run(shop):
    wanted = [shop.approved.start(group="g").id]
    for _ in range(1100):
        shop.remind.start(group="g")
        shop.approved.start(group="h")
    wanted.insert(0, shop.approved.start(group="g").id)
    first = shop.tsumugi.page_of_runs(group="g", flow="approved")
    second = shop.tsumugi.page_of_runs(group="g", flow="approved", before=first.next)
    assert [[run.id for run in page.runs] for page in (first, second)] == [wanted[:1], wanted[1:]]
    assert second.next is None
    assert [run.id for run in shop.tsumugi.runs(group="g", flow="approved")] == wanted


def test_the_page_of_a_run_with_100_000_nodes(shop, cost):
    @shop.rig.flow
    def big(f):
        return f.fan_out("each", shop.rig.echo, over=lambda i, d: range(i), collect=True)

    run = big.start(MANY)
    shop.rig.advance()

    page, items = cost(f"{RUNS}{run.id}/")
    assert "100,000 children" in text_of(page)
    assert items < 50
    page, items = cost(f"{RUNS}{run.id}/node/each/?after=each:99000")
    assert "each:99050" in text_of(page)
    assert items < 200
    assert cost(f"/api/runs/{run.id}/nodes?parent=each")[1] < 1000


def test_a_graph_too_large_to_draw_is_listed_in_pages(shop, cost):
    @shop.rig.flow
    def long(f):
        node = f.node("n0", shop.rig.echo)
        for number in range(1, 2000):
            node = f.node(f"n{number}", shop.rig.echo, after=[node])

    page, items = cost(f"{RUNS}{long.start().id}/")
    assert "too large to draw" in text_of(page)
    assert items < 600
    assert " n500 PENDING" in text_of(cost(next_page(page))[0])


@pytest.mark.parametrize("size", [1000, pytest.param(MANY, marks=pytest.mark.slow)])
def test_the_pages_of_a_wide_chord_and_a_long_chain(shop, cost, size):
    echo = shop.rig.echo
    wide = shop.tsumugi.start(chord([echo.si(n) for n in range(size)], echo.s()))
    long = shop.tsumugi.start(chain(echo.si(n) for n in range(size // 10)))
    shop.rig.advance()

    for run, words in (wide, f"group of {size:,}"), (long, f"{size // 10 - 10:,} steps"):
        page, items = cost(f"{RUNS}{run.id}/")
        assert words in text_of(page)
        assert items < 60
    assert cost(f"{RUNS}{wide.id}/node/main:0/?after=main:0:900")[1] < 200
    assert cost(f"{RUNS}{long.id}/node/main/?after=main:20")[1] < 200
