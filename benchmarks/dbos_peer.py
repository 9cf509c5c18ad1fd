"""DBOS in a process of its own. It reads a work's name on each line, and prints its seconds."""

import sys
import time

from dbos import DBOS

COUNT = 1000
# Its default of a second would flatter us.
POLL = 0.01

DBOS(config={"name": "bench", "system_database_url": sys.argv[1], "log_level": "ERROR"})


@DBOS.step()
def step():
    return 0


@DBOS.workflow()
def steps():
    for _ in range(COUNT):
        step()


@DBOS.workflow()
def child(number):
    pass


@DBOS.workflow()
def fan_out():
    for handle in [queue.enqueue(child, number) for number in range(COUNT)]:
        handle.get_result(polling_interval_sec=POLL)


DBOS.launch()
queue = DBOS.register_queue("bench", polling_interval_sec=POLL)
for line in sys.stdin:
    began = time.perf_counter()
    {"steps": steps, "fan-out": fan_out}[line.strip()]()
    print("seconds", time.perf_counter() - began, flush=True)
DBOS.destroy()
