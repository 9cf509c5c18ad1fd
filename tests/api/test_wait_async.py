import asyncio
import threading

import pytest

from celery_tsumugi import RunCancelledError, RunFailedError, StoreUnavailableError
from tests.support.servers import eventually


def watchers():
    return [thread for thread in threading.enumerate() if thread.name == "tsumugi-waits"]


def test_many_waiters_share_one_thread_and_each_gets_its_end(rig):
    runs = [rig.start(rig.echo, n) for n in range(20)]
    failing, cancelled, late = rig.start(rig.boom), *(rig.start(rig.echo, delay=99) for _ in "ab")

    async def main():
        before = threading.active_count()
        waits = [asyncio.create_task(run.wait_async()) for run in runs * 10]
        others = [asyncio.create_task(run.wait_async(60)) for run in (failing, cancelled, late)]
        with pytest.raises(TimeoutError, match="no `celery worker`"):
            await late.wait_async(0)
        assert threading.active_count() <= before + 1
        cancelled.cancel()
        rig.drain()
        others[2].cancel()
        assert await asyncio.gather(*waits) == list(range(20)) * 10
        ends = await asyncio.gather(*others, return_exceptions=True)
        assert list(map(type, ends)) == [RunFailedError, RunCancelledError, asyncio.CancelledError]
        assert await runs[1].wait_async(0) == 1

    asyncio.run(main())
    eventually(lambda: not watchers())
    assert late.status().state == "SCHEDULED"


def test_it_sits_out_an_outage_and_a_silent_store_holds_up_no_loop(memory_rig):
    rig = memory_rig
    run, transact, answers = rig.start(rig.echo, 7), rig.store.inner.transact, threading.Event()
    rig.drain()

    def away(transaction):
        answers.wait()
        raise StoreUnavailableError("it is away")

    async def main():
        rig.store.inner.transact = away
        patient = asyncio.create_task(run.wait_async())
        with pytest.raises(TimeoutError, match="does not answer"):
            await run.wait_async(0)
        answers.set()
        with pytest.raises(TimeoutError, match="it is away"):
            await run.wait_async(0)
        rig.store.inner.transact = transact
        assert await patient == 7

    asyncio.run(main())
