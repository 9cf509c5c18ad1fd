"""Tasks to break things under."""

import asyncio
import os
import signal
import sys
import time
from contextlib import suppress

from billiard import connection as pipes
from celery import signals
from celery.concurrency.asynpool import AsynPool, ResultHandler
from celery.worker.control import inspect_command
from kombu import Connection, Consumer, Exchange, Queue

from celery_tsumugi import Args, Step, Tsumugi, context
from celery_tsumugi.compat import prefork
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)


def _work(gate):
    kit.record(context().run_id, context().node_id, os.getpid())
    kit.pass_gate(gate)
    return context().attempt


safe = tsumugi.performer(app.task(name="safe")(_work))
late_acked = app.task(name="late_acked", acks_late=True)(_work)
payment = app.task(name="payment")(_work)


@tsumugi.performer
def outlived_by_its_rerun(gate):
    """The first attempt waits; any later one ends at once."""
    attempt = context().attempt
    kit.record(context().run_id, "began", attempt)
    if attempt == 1:
        kit.pass_gate(gate)
    context().step.do("effect", kit.record, context().run_id, "effect", attempt)
    return attempt


@tsumugi.performer(max_stalls=2)
def killer():
    kit.record(context().run_id)
    os.kill(os.getpid(), signal.SIGKILL)


@app.task
def quitter():
    sys.exit(3)


@tsumugi.performer
def quick(number=0):
    kit.record(context().run_id, context().node_id)
    time.sleep(0.01)
    return number


@app.task(name="anything")
def anything(*args, **kwargs):
    kit.record("anything", "ran")


@tsumugi.performer
def noop(number=0):
    return number


@tsumugi.performer(timeout=0.4)
def dawdles(seconds, beat=False):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0.02)
        if beat:
            context().heartbeat()
    return "finished"


@tsumugi.performer
async def meets(mark, count):
    """Ends only once so many are running."""
    kit.record(mark)
    while len(kit.effects(mark)) < count:
        await asyncio.sleep(0.01)
    return context().run_id


@app.task(expires=0.2)
def perishable():
    pass


@app.task(bind=True)
def revocable(self, gate):
    kit.record(context().run_id, self.request.id)
    kit.pass_gate(gate)


@tsumugi.flow
def chord(f):
    each = f.fan_out("each", quick, over=lambda i, d: range(10), collect=True, max_failures=0)
    return f.node(
        "sum", quick, after=[each], input=lambda i, d: Args(sum(d[each].results.values()))
    )


@tsumugi.flow
def wide(f):
    f.fan_out("each", noop, over=lambda i, d: range(i))


@tsumugi.flow
def gated_pair(f):
    first = f.node("first", payment, input=lambda i, d: Args(i))
    return f.node("second", quick, after=[first], input=lambda i, d: Args(d[first]))


@tsumugi.workflow
def journey(i, step: Step):
    run_id = context().run_id
    step.do("one", kit.record, run_id, "one")
    kit.record(run_id, "between")
    kit.pass_gate(i["gate"])
    step.do("two", kit.record, run_id, "two")
    step.wait("sleep", i["sleep"])
    step.do("three", kit.record, run_id, "three")


@tsumugi.workflow
def sleeper(seconds, step: Step):
    step.wait("sleep", seconds)
    kit.record(context().run_id, "awake")


@app.task
def plain_nap():
    time.sleep(0.02)


@app.task
def loses_a_broker(url):
    """Does to a connection what Celery's consumer does when the wrong socket fails first."""
    connection = Connection(url)
    control = Queue("control", Exchange("control", type="fanout"), auto_delete=True)
    held = []
    Consumer(connection.default_channel, [Queue("tasks")], on_message=held.append).consume()
    Consumer(connection.channel(), [control]).consume()
    connection.Producer().publish("held", routing_key="tasks")
    while not held:
        connection.drain_events(timeout=60)
    with suppress(TimeoutError):
        while True:
            connection.drain_events(timeout=0.01)
    kit.record("polling")
    kit.pass_gate("gate")
    connection.collect()
    connection.close()
    return "alive"


# The pool's pipes get higher numbers than these.
_spare = [os.open(os.devnull, os.O_RDONLY) for _ in range(app.conf.get("spare_files", 0))]


@inspect_command()
def free_spare_files(state):
    while _spare:
        os.close(_spare.pop())
    return "ok"


@inspect_command()
def result_pipes(state):
    return [process.pid for process in state.consumer.pool._pool._fileno_to_outq.values()]


@app.task
def fails_in_two_parts():
    """Its process writes the start of the result to the main process, and the rest at a gate."""
    send, text = pipes.Connection._send, "é" * 2000

    def send_in_two_parts(pipe, data):
        if (start := bytes(data).find(text.encode())) < 0:
            send(pipe, data)
            return
        pipes.Connection._send = send
        send(pipe, data[: start + 20])
        kit.record("half", os.getpid())
        kit.pass_gate("rest")
        send(pipe, data[start + 20 :])
        kit.record("whole")

    pipes.Connection._send = send_in_two_parts
    raise ValueError(text)


@app.task
def exits_slowly():
    """Its files close well before it has an exit code, as a dying process's may."""
    os.closerange(3, 1024)
    time.sleep(0.5)
    os._exit(1)


@signals.worker_init.connect
def watch_the_pool(**_):
    if not app.conf.get("watch_pool"):
        return
    prefork._LONGEST_EXIT = 60
    on_exit, drain = AsynPool._event_process_exit, ResultHandler.on_stop_not_started

    def note_exit(pool, hub, process):
        on_exit(pool, hub, process)
        kit.record("noticed", process not in pool._pool)

    def note_draining(handler):
        kit.record("draining")
        drain(handler)

    AsynPool._event_process_exit, ResultHandler.on_stop_not_started = note_exit, note_draining
