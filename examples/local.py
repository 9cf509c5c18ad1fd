"""What lets the examples run with no server: a real worker on SQLite files."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from celery_tsumugi import Run, Tsumugi

CHECKOUT = Path(__file__).parents[1]


class Worker:
    """``celery -A MODULE worker``, where the module is the one that the app is named after."""

    def __init__(self, module: str, log: Path) -> None:
        self._log = log
        self._interruption: BaseException | None = None
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "celery", "-A", module, "worker", "--concurrency", "2"],
                cwd=CHECKOUT,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                # A process group of its own: Ctrl-C goes to the example, which then calls `stop`.
                start_new_session=True,
            )
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, self._interrupt)

    def _interrupt(self, number: int, frame: object) -> None:
        is_ctrl_c = number == signal.SIGINT
        self._interruption = KeyboardInterrupt() if is_ctrl_c else SystemExit(128 + number)
        raise self._interruption

    def check(self) -> None:
        """For loops that wait on the worker."""
        # Python drops an exception that lands in a finalizer or a weak reference's callback.
        if self._interruption:
            raise self._interruption
        if self.process.poll() is not None:
            sys.exit(f"The worker has stopped:\n{self._log.read_text(errors='replace')}")

    def stop(self) -> None:
        """Kills it with its pool. Its files are thrown away, and a warm shutdown takes seconds."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextmanager
def local_files(tsumugi: Tsumugi) -> Iterator[Path]:
    """Points the app at a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="tsumugi-example-") as folder, closing(tsumugi):
        # Celery reads these here and in the worker. Any that name a real broker must go.
        for name in [name for name in os.environ if name.startswith("CELERY_")]:
            del os.environ[name]
        os.environ["CELERY_BROKER_URL"] = f"sqla+sqlite:///{folder}/broker.sqlite"
        os.environ["CELERY_RESULT_BACKEND"] = f"db+sqlite:///{folder}/runs.sqlite"
        yield Path(folder)


@contextmanager
def running_worker(tsumugi: Tsumugi, folder: Path) -> Iterator[Worker]:
    """Runs a worker until the block ends, and then kills it."""
    # kombu creates its tables at first use, and two processes would race to do that.
    with tsumugi.app.connection_for_write() as connection:
        connection.default_channel.queue_declare(tsumugi.app.conf.task_default_queue)

    worker = Worker(tsumugi.app.main, folder / "worker.log")
    try:
        while not tsumugi.workers():
            worker.check()
            time.sleep(0.05)
        yield worker
    finally:
        worker.stop()


@contextmanager
def local_worker(tsumugi: Tsumugi) -> Iterator[Worker]:
    with local_files(tsumugi) as folder, running_worker(tsumugi, folder) as worker:
        yield worker


def show(run: Run[object]) -> None:
    """Prints the run's state, and each node with its steps."""
    print(f"{run.id}: {run.status().state}")
    for node in run.nodes():
        reason = (node.error or "").partition("\n")[0]
        print(f"  {node.id:<28} {node.state:<10} {reason}".rstrip())
        for step in node.steps:
            print(f"    {step.name:<26} {step.state}")
