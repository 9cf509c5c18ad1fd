"""A read that may be cut brings a bounded number of bytes."""

import pytest

from celery_tsumugi import context
from celery_tsumugi.model.transaction import READ_BYTES, Cell, Member, Range, Size, Transaction

CELLS = [Cell("h", str(number)) for number in range(5)]


def read_some(store, reads):
    return store.transact(Transaction(reads=reads, may_cut=True)).values


@pytest.mark.parametrize(("size", "count"), [(10, 5), (READ_BYTES // 2, 2), (READ_BYTES + 1, 1)])
def test_a_reply_ends_with_the_cell_that_fills_it(opened, size, count):
    texts = [cell.field * size for cell in CELLS]
    cells = dict(zip(CELLS, texts, strict=True))
    opened.store.transact(Transaction(cells=cells, members={Member("s", "m"): 1}))
    small = [Cell("h", "absent"), Member("s", "m"), Size("s"), Range("s", 5)]
    assert read_some(opened.store, small + CELLS) == [None, 1, 1, [("m", 1)], *texts[:count]]
    assert opened.store.transact(Transaction(reads=CELLS)).values == texts


def test_results_are_read_as_they_are_used(rig):
    sizes = [1, 1, 1, READ_BYTES, READ_BYTES, 0, READ_BYTES, 1]
    big_reads = []

    @rig.task
    def make(size):
        return "x" * size or None

    @rig.task
    def measure():
        found, calls = [], len(rig.store.calls)
        for key, text in context().results("each"):
            found.append((key, len(text or "")))
            reads = [read for call in rig.store.calls[calls:] for read in call.reads[:1]]
            big_reads.append(sum(getattr(read, "field", "").startswith("r|") for read in reads))
        return found

    @rig.flow
    def flow(f):
        each = f.fan_out("each", make, over=lambda i, d: sizes)
        return f.node("measure", measure, after=[each])

    run = flow.start()
    rig.drain()
    assert run.wait(0) == [(str(number), size) for number, size in enumerate(sizes)]
    assert big_reads == [1, 1, 1, 1, 2, 3, 3, 4]
