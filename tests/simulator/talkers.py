"""Workflows that receive messages, await steps side by side, spawn and restart.

Each restart adds a ``~`` to the path.
"""

import asyncio
from contextlib import suppress
from functools import partial
from itertools import count

from celery_tsumugi.body.attempt import current_attempt
from celery_tsumugi.errors import EventTimeoutError, StepFailedError
from tests.simulator.plans import STEPS, TASKS, Plan
from tests.simulator.program import PlannedError, Program

TOPICS = "abc"
_STEPS = ["receive"] * 6 + ["tasks", "gather", "again", "mixed"] * 2 + ["undo", "child", "child"]


def restarts_of(path):
    return len(path) - len(path.rstrip("~"))


class TalkPlan(Plan):
    spawners = (*TASKS, "work")

    def topics(self, path, name):
        """Of a step that receives, also when it waits again."""
        choices = ["a", "a", "b", "ab", "ab", "cb", "abc"]
        return choices[int(self.chance(path, name.partition(" ")[0]) * len(choices))]

    def restarts(self, path):
        return restarts_of(path) < 2 and self.chance(path, "restarts") < 0.6

    def _workflow(self):
        rng, workflow = self._random, super()._workflow()
        timeouts = [None, None, None, 0, 0.05, 1]
        arguments = dict.fromkeys(["receive", "gather", "again", "mixed"], timeouts)
        arguments["child"] = [*TASKS, "leaf", "leaf", *self.canvas_names[1:]]
        kinds = rng.choices(_STEPS, k=rng.randint(1, 4))
        steps = [(kind, rng.choice(arguments.get(kind, [None]))) for kind in kinds]
        workflow.steps = workflow.steps[: rng.randint(0, 1)] + steps
        rng.shuffle(workflow.steps)
        return workflow

    def _node(self, node_id, earlier):
        node = super()._node(node_id, earlier)
        if self.workflows and node.kind == "subflow":
            node.target = "work"
        return node


class TalkProgram(Program):
    # The `ConversationChecks`.
    checks = None

    def workflow_body(self, path, step):
        body = self._talk(path, step)
        if any(kind == "gather" for kind, _ in self.plan.workflows["work"].steps):
            return body
        # It awaits nothing, so it runs as a plain function does, with no loop.
        try:
            body.send(None)
        except StopIteration as stop:
            return stop.value

    async def _talk(self, path, step):
        attempt = current_attempt.get()
        execution, node = self.monitor.body_started(attempt), attempt.node
        self.checks.pass_began(attempt, path)
        try:
            for number, (kind, argument) in enumerate(self.plan.workflows["work"].steps):
                name = f"{kind}{number}"
                if kind == "gather":
                    await self._gather(step.aio, path, name, argument)
                elif kind in STEPS:
                    self._step(step, path, name, kind, argument)
                else:
                    getattr(self, f"_{kind}")(step, path, name, argument)
        except (PlannedError, StepFailedError):
            execution.raised = True
            raise
        self._spawn(path)
        if self.plan.restarts(path) and not (node.parent_id or node.run.shape.is_flow):
            execution.restart = f"{path}~"
            step.restart(execution.restart)
        execution.result = f"{path}#{attempt.token}"
        return execution.result

    def _receive(self, step, path, name, timeout):
        for full in name, f"{name} (wait 2)":
            with suppress(EventTimeoutError):
                self.checks.receiving(full, timeout)
                message = step.receive(name, *self.plan.topics(path, name), timeout=timeout)
                self.checks.received(full, message)
                return

    def _again(self, step, path, name, timeout):
        for wait in count(1):
            with suppress(EventTimeoutError):
                step.wait_for_event(name, (timeout or 0.02) if wait < 3 else None)
                self.world.tally["events after a timeout"] += wait > 1
                return

    def _child(self, path, name):
        task = list(TASKS)[int(self.plan.chance(path, name, "task") * len(TASKS))]
        return partial(self.target(task), f"{path}:{name}", [])

    def _tasks(self, step, path, name, _):
        names = [f"{name}{n}" for n in "xyz"]
        with suppress(*[StepFailedError] * (self.plan.chance(path, name, "catches") < 0.5)):
            results = step.parallel({each: self._child(path, each) for each in names})
            is_own = all(results[each].startswith(f"{path}:{each}#") for each in names)
            self.monitor.check(is_own, "step.parallel has mixed up its results:", results)

    def _mixed(self, step, path, name, timeout):
        """Its children must not hold up the wake for a message."""
        branches = {f"{name}{n}": self._child(path, f"{name}{n}") for n in "xy"}

        def receive():
            with suppress(EventTimeoutError):
                topics = self.plan.topics(path, f"{name}z|mail")
                self.checks.receiving(f"{name}z|mail", timeout)
                message = step.receive("mail", *topics, timeout=timeout)
                self.checks.received(f"{name}z|mail", message)

        step.parallel(branches | {f"{name}z": receive})

    async def _gather(self, aio, path, name, timeout):
        returned = []

        async def effect(name):
            self.monitor.step_started(current_attempt.get(), name)
            calls = self.calls[f"{path}|{name}"]
            calls.append(None)
            self.world.hazard_in_body(f"{path}|{name}")
            await asyncio.sleep(self.plan.chance(path, name, len(calls)) ** 3 / 3)
            if self.plan.chance(path, name, "fails", len(calls)) < 0.15:
                raise PlannedError(name)

        async def receive(name):
            self.checks.receiving(name, timeout)
            message = await aio.receive(name, *self.plan.topics(path, name), timeout=timeout)
            self.checks.received(name, message)

        kinds = [
            lambda name: aio.do(name, effect, name),
            lambda name: aio.do(name, effect, name),
            lambda name: aio.do(name, self._child(path, name)),
            lambda name: aio.wait(name, 0.1),
            receive,
            receive,
        ]

        async def branch(letter):
            for each in f"{name}{letter}1", f"{name}{letter}2":
                with suppress(EventTimeoutError):
                    await kinds[int(self.plan.chance(path, each, "kind") * len(kinds))](each)
                    returned.append(each)
                    self.checks.returned_in_order(returned)

        await asyncio.gather(*map(branch, "xyz"))
        self.world.tally["gathers"] += 1
