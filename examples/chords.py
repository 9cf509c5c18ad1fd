"""Kills a worker under 50 chords, twice: ``python -m examples.chords [--redis]``.

Both rounds have the same tasks and the same calls. Only ``tsumugi_durable_canvas`` differs.
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from celery import Celery, chord, states

from celery_tsumugi import RunFailedError, Tsumugi
from examples.local import Worker, local_files, running_worker

CHORDS = 50
MEMBERS = 4
TASKS = CHORDS * (MEMBERS + 1)
PATIENCE = 15

app = Celery("examples.chords")
# With the default, a dead worker would be noticed after 30 s.
app.conf.tsumugi_lease = 4
tsumugi = Tsumugi(app)

RULES = f"""\
Each round queues {CHORDS} chords of {MEMBERS} tasks and a body. When a third of the tasks have
begun, the worker and its pool get SIGKILL, and a new worker takes over.
The tasks are plain ones, with no acks_late. So a run does not repeat one that was cut
short: its chord fails with WorkerLostError, and the demo then calls resume().
With acks_late or guarantee="at-least-once", it would run again unasked.
A chord is hanging if it is still PENDING when no task has begun for {PATIENCE} s."""
ON_SQLITE = "The broker and the backend are SQLite files. --redis runs it on Redis."
ON_REDIS = """\
The broker and the backend are a Redis of the demo's own. Plain Celery would get back
what the dead worker had only prefetched after an hour, which the demo does not wait for."""


def work(log: str, name: str) -> None:
    with open(log, "a") as file:
        file.write(f"{name}\n")
    time.sleep(0.05)


@app.task
def square(number: int, log: str) -> int:
    work(log, f"square {number}")
    return number**2


@app.task
def add_up(squares: list[int], first: int, log: str) -> int:
    work(log, f"add_up {first}")
    return sum(squares)


class Round:
    """Calls the chords. Its log, which is outside Celery, has a line for each task that began."""

    def __init__(self, log: Path) -> None:
        log.touch()
        self._log = log
        # The right answer, by the id of the chord's result.
        self._answers: dict[str, int] = {}
        for first in range(0, CHORDS * MEMBERS, MEMBERS):
            numbers = range(first, first + MEMBERS)
            result = chord(square.s(n, str(log)) for n in numbers)(add_up.s(first, str(log)))
            self._answers[result.id] = sum(n**2 for n in numbers)

    def begun(self) -> list[str]:
        return self._log.read_text().splitlines()

    def ids_in(self, *wanted: str) -> list[str]:
        return [id for id in self._answers if app.AsyncResult(id).state in wanted]

    def wait(self, worker: Worker) -> None:
        count, since = 0, time.monotonic()
        while self.ids_in(*states.UNREADY_STATES) and time.monotonic() < since + PATIENCE:
            worker.check()
            time.sleep(0.5)
            if (now := len(self.begun())) > count:
                count, since = now, time.monotonic()

    def report(self, title: str) -> int:
        """Gives the number of chords that have the right answer."""
        done = sum(app.AsyncResult(id).result == right for id, right in self._answers.items())
        failed = len(self.ids_in(states.FAILURE))
        hanging = len(self.ids_in(*states.UNREADY_STATES))
        twice = sum(times > 1 for times in Counter(self.begun()).values())
        print(f"{title:<22}{done:>9}{failed:>8}{hanging:>9}{twice:>19}", flush=True)
        return done


def play(folder: Path, *, durable: bool) -> int:
    app.conf.tsumugi_durable_canvas = durable
    app.control.purge()
    chords = Round(folder / f"begun-{durable}.log")
    # Celery creates its tables at first use, and the pool's processes would race to do that.
    chords.ids_in(states.SUCCESS)

    with running_worker(tsumugi, folder) as doomed:
        while len(chords.begun()) < TASKS // 3:
            doomed.check()
            time.sleep(0.01)
        # Leaving the block sends the SIGKILL.

    with running_worker(tsumugi, folder) as worker:
        chords.wait(worker)
        done = chords.report("with the setting" if durable else "without the setting")
        if not durable:
            return done
        for id in chords.ids_in(states.FAILURE):
            run = tsumugi.run_of(id)
            # The result shows the failure a moment before the run has ended.
            with suppress(RunFailedError):
                run.wait(PATIENCE)
            run.resume()
            run.wait(4 * PATIENCE)
        return chords.report("  and after resume()")


@contextmanager
def own_redis(folder: Path) -> Iterator[None]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:
        try:
            for name in "CELERY_BROKER_URL", "CELERY_RESULT_BACKEND":
                os.environ[name] = f"redis://127.0.0.1:{port}"
            with app.connection_for_write() as connection:
                connection.ensure_connection(max_retries=50, interval_start=0.1, interval_step=0)
            yield
        finally:
            server.kill()


def main() -> int:
    parser = argparse.ArgumentParser("python -m examples.chords", description="Kills a worker.")
    parser.add_argument("--redis", action="store_true", help="start a Redis in place of SQLite")
    on_redis = parser.parse_args().redis
    if on_redis and not shutil.which("redis-server"):
        parser.error("--redis needs the program redis-server; install it, or leave the option out")

    print(RULES, ON_REDIS if on_redis else ON_SQLITE, sep="\n\n", end="\n\n")
    print(f"{'chords':<22} finished  failed  hanging  tasks begun twice", flush=True)
    try:
        with local_files(tsumugi) as folder, own_redis(folder) if on_redis else nullcontext():
            play(folder, durable=False)
            return 0 if play(folder, durable=True) == CHORDS else 1
    except KeyboardInterrupt:
        print("\nInterrupted. The worker has stopped.")
        return 130


if __name__ == "__main__":
    sys.exit(main())
