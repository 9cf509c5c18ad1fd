"""Executes many canvases at once on a cluster, on plain Celery or as runs."""

import json
import time
import warnings
from collections import Counter, defaultdict
from contextlib import suppress

from celery import Signature, signals

from celery_tsumugi import Args, InvalidInputError, RunFailedError
from tests.differential import faults, model
from tests.differential.building import build
from tests.differential.forms import bodies_after_a_replacing_chord
from tests.differential.observing import Observation, in_order, observe
from tests.support.cluster import unique
from tests.support.servers import eventually

# For all the runs of a batch to end. Only a broken run takes that long.
PATIENCE = 60


class Log:
    """Reads what the app records from now on. `Kit.effects` would read it all at each poll."""

    def __init__(self, c):
        self.path = c.kit.folder / "effects"
        self.path.touch()
        self.offset = self.path.stat().st_size
        self.calls = defaultdict(list)
        self.messages = defaultdict(Counter)
        # By task id: what Celery's tracer has raised outside the body.
        self.crashes = {}

    def read(self):
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            self.offset += len(line) + 1
            kind, key, entry = json.loads(line)
            if kind == "call":
                self.calls[key].append(entry)
            elif kind == "crash":
                self.crashes[key] = entry
            else:
                self.messages[key][entry] += 1

    def is_quiet(self):
        """A task sends all that it will before it ends, so after this nothing more can happen."""
        self.read()
        return all(n["sent"] <= n["begun"] == n["ended"] for n in self.messages.values())


class Trial:
    """One execution of one canvas."""

    def __init__(self, c, source, log):
        self.c, self.source, self.log = c, source, log
        self.id = unique()
        self.result = self.refusal = self.unbuildable = None

    def start(self):
        with warnings.catch_warnings(action="ignore"):
            try:
                self._build_and_send()
            finally:
                self.c.app.conf.task_allow_error_cb_on_chord_header = False
        return self

    def _build_and_send(self):
        try:
            # The model and the faults read a copy that is never sent, and so never changed.
            self.copy = build(self.c, self.source, self.id)
        except (AttributeError, IndexError, KeyError, TypeError) as error:
            self.unbuildable = error
            return
        self.expected = model.expect(self.copy, self.c.value_of)
        self.call = build(self.c, self.source, self.id)
        try:
            self.result = self.send(self.call)
        except Exception as error:
            self.refusal = ["refused", type(error).__name__, str(error)]

    def observe(self):
        self.log.read()
        leaked = bodies_after_a_replacing_chord(self.copy.canvas)
        calls = self.log.calls[self.id]
        calls = [call | {"group": None} if call["label"] in leaked else call for call in calls]
        seen = observe(self.c, self.result, calls, self.call.known_ids, self.expected)
        seen.crashes = [crash for call in calls if (crash := self.log.crashes.get(call.get("id")))]
        return Observation(self.refusal, calls=seen.calls) if self.refusal else seen

    def problems(self, seen):
        return []


class PlainTrial(Trial):
    is_durable = False

    def send(self, call):
        canvas = call.canvas
        if faults.drops_the_options_of(canvas):
            # As a step or a member, Celery sends it so too.
            canvas = Signature(dict(canvas), app=self.c.app)
        return canvas.apply_async(call.args, call.kwargs, **call.options)

    @classmethod
    def execute(cls, c, sources):
        log = Log(c)
        signals.after_task_publish.connect(c.log_sent)
        try:
            trials = [cls(c, source, log).start() for source in sources]
        finally:
            signals.after_task_publish.disconnect(c.log_sent)
        eventually(log.is_quiet, PATIENCE, "Celery to go quiet")
        # A chord that fails may revoke its body by a broadcast, which this one waits behind.
        assert c.app.control.ping(timeout=PATIENCE, limit=1)
        return trials


class DurableTrial(Trial):
    is_durable = True
    run = None

    def send(self, call):
        arguments = Args(*call.args, **call.kwargs)
        try:
            self.run = self.c.tsumugi.start(call.canvas, arguments, celery_options=call.options)
        except InvalidInputError as error:
            # Where Celery refuses the call, its own exception must be the cause.
            raise error.__cause__ or error from None
        return self.run.async_result

    @classmethod
    def execute(cls, c, sources):
        log = Log(c)
        trials = [cls(c, source, log).start() for source in sources]
        give_up = time.monotonic() + PATIENCE
        for trial in trials:
            # `problems` tells how it ended, and if it has not.
            with suppress(Exception):
                if trial.run:
                    trial.run.wait(max(0, give_up - time.monotonic()))
        return trials

    def problems(self, seen):
        if not self.run:
            return []
        state = self.run.status().state
        if state != ("FAILED" if self.expected.failed else "COMPLETED"):
            return [f"the run is {state}"]
        try:
            waited = ["value", in_order(self.c.typed(self.run.wait(0)), self.expected.adders)]
        except RunFailedError as error:
            # Of several failures, the run names the first in time, and `get()` the first in place.
            is_known = error.message in self.expected.failures or error.type == "ChordError"
            # Before 5.7, an empty group that ends a chain is its result, and shows no failure.
            is_shown = seen.outcome[0] == "raises" or getattr(self.result, "results", None) == []
            waited = seen.outcome if is_known and is_shown else repr(error)
        return [] if waited == seen.outcome else [f"wait() gives {waited}, get() {seen.outcome}"]
