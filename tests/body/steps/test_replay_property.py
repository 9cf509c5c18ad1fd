"""Random workflows give one result and one set of effects, however often they are interrupted."""

import asyncio
from collections import Counter
from random import Random

import pytest

from celery_tsumugi import EventTimeoutError, StepFailedError, context
from celery_tsumugi.body.steps.replay import Replay
from celery_tsumugi.engine.nodes import attempts
from celery_tsumugi.model.outcomes import Lost, Stopped
from celery_tsumugi.store.memory import MemoryStore
from tests.support.rig import Clock, ClockedStore, Rig

SIMPLE = "value", "set", "caught", "task", "failed task", "nap", "timeout", "message"


class PickyError(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


def program(random, depth=0):
    kinds = (*SIMPLE, *(("together", "nested", "choice") if depth < 2 else ()))
    steps = []
    for kind in random.choices(kinds, k=random.randint(1, 4)):
        count = {"together": 3, "nested": 1, "choice": 2}.get(kind, 0)
        steps.append((kind, [program(random, depth + 1) for _ in range(count)]))
    return steps


class Interpreter:
    """Each step's argument holds all that its branch has seen, so any change shows in the end."""

    def __init__(self, rig, step, is_async, naps):
        self.rig, self.step, self.is_async, self.naps = rig, step, is_async, naps

    async def call(self, method, *args, **kwargs):
        if self.is_async:
            return await getattr(self.step.aio, method)(*args, **kwargs)
        return getattr(self.step, method)(*args, **kwargs)

    async def run(self, steps, path, seen):
        for number, (kind, parts) in enumerate(steps):
            name = f"{path}-{number}"
            seen = [*seen, await self.take(kind, parts, name, repr(seen)[-200:])]
            if self.naps:
                await self.call("wait", f"{name} pause", 1)
        return seen

    def effect(self, name, seen, kind):
        self.rig.calls.append((name, seen))
        if kind == "caught":
            raise PickyError(code=len(seen))
        return {f"{name} {n}" for n in range(4)} if kind == "set" else (name, len(seen))

    async def take(self, kind, parts, name, seen):
        try:
            if kind in ("value", "set", "caught"):
                value = await self.call("do", name, self.effect, name, seen, kind)
                return sorted(value) if kind == "set" else value
            if kind in ("task", "failed task"):
                task = self.rig.echo if kind == "task" else self.rig.boom
                return await self.call("do", name, task, f"{name} {seen}")
            if kind == "nap":
                return await self.call("wait", name, 5)
            if kind == "timeout":
                return await self.call("wait_for_event", name, 5)
            if kind == "message":
                return (await self.call("receive", name, "topic")).topic
            if kind == "choice":
                return await self.run(parts[len(seen) % 2], name, [])
            if kind == "nested":
                return await self.call("do", name, self.run, parts[0], name, [])
            branches = [self.run(part, f"{name}-{n}", []) for n, part in enumerate(parts)]
            if self.is_async:
                return await asyncio.gather(*branches)
            try:
                return [await branch for branch in branches]
            finally:
                for branch in branches:
                    branch.close()
        except PickyError as error:
            return str(error), error.code
        except (StepFailedError, EventTimeoutError) as error:
            return type(error).__name__


def execute(steps, is_async, interruption, monkeypatch):
    rig = Rig(ClockedStore(MemoryStore(), Clock()), lease=4)

    @rig.workflow(max_stalls=10_000)
    async def random_steps(i, step):
        context().log("begun")
        return await Interpreter(rig, step, is_async, interruption == "sleeps").run(steps, "s", [])

    store_from = Replay.store_from

    def crashing(replay, name, change):
        """Once a record is stored, the attempt writes nothing more, and ends as a lost one."""
        if record := store_from(replay, name, change):
            replay.attempt.lost = True
            replay.halt(Lost("it has crashed"))
        return record

    def report(draft, run_id, node_id, token, outcome):
        original(draft, run_id, node_id, token, Lost("") if type(outcome) is Stopped else outcome)

    original = attempts.report

    run = random_steps.start()
    for _ in range(60):
        run.post("topic")
    with monkeypatch.context() as patch:
        if interruption == "crashes":
            patch.setattr(Replay, "store_from", crashing)
            patch.setattr(attempts, "report", report)
        while run.status(detail="none").state == "RUNNING":
            rig.pass_time(50)
    return run.wait(0), Counter(rig.calls), run.node("main").logs


@pytest.mark.parametrize("is_async", [False, True], ids=["plain", "aio"])
@pytest.mark.parametrize("interruption", ["sleeps", "crashes"])
def test_interruptions_change_nothing(monkeypatch, is_async, interruption):
    for seed in range(25):
        steps = program(Random(seed))
        result, effects, logs = execute(steps, is_async, None, monkeypatch)
        again, repeated, logged = execute(steps, is_async, interruption, monkeypatch)
        assert (again, repeated.keys(), logged) == (result, effects.keys(), logs), seed
        # Steps that run side by side may be cut off between their effect and their record.
        assert repeated == effects or (is_async and interruption == "crashes"), seed
