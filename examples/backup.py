"""A failure handler, a clean-up and a resume: ``python -m examples.backup``.

The first try fails, since the target is not mounted: the alert goes out, and the lock is released.
With the target in place, a resume uploads the archive that the first try made.
"""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from celery import Celery
from pydantic import BaseModel

from celery_tsumugi import Args, FlowBuilder, Node, RunFailedError, RunFailure, Tsumugi
from examples.local import local_worker, show

app = Celery("examples.backup")
tsumugi = Tsumugi(app)


class Job(BaseModel):
    source: Path
    work: Path
    target: Path


@app.task
def lock(work: Path) -> Path:
    path = work / "backup.lock"
    path.touch(exist_ok=False)
    return path


@app.task
def pack(source: Path, work: Path) -> Path:
    return Path(shutil.make_archive(str(work / "backup"), "gztar", source))


@tsumugi.performer(max_attempts=2)
def upload(archive: Path, target: Path) -> Path:
    return shutil.copyfile(archive, target / archive.name)


@app.task
def alert(failure: RunFailure) -> str:
    """A real one would page somebody."""
    return f"The backup failed: {failure.type}: {failure.message}"


@app.task
def unlock(path: Path) -> None:
    path.unlink(missing_ok=True)


@tsumugi.flow(deadline=3600)
def backup(f: FlowBuilder[Job]) -> Node[Path]:
    locked = f.node("lock", lock, input=Args(f.input.work))
    packed = f.node("pack", pack, after=[locked], input=Args(f.input.source, f.input.work))
    # The lock guards the source, so it goes once packing has ended in any way, even by a cancel.
    # To pack again under a new lock, resume with from_node="lock".
    f.node(
        "unlock",
        unlock,
        after=[locked, packed],
        trigger="finally",
        when=lambda job, d: d.get(locked) is not None,
        input=Args(locked.result),
    )
    f.on_failure("alert", alert, input=Args(f.failure))
    return f.node("upload", upload, input=Args(packed.result, f.input.target))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, local_worker(tsumugi):
        job = Job(source=Path(__file__).parent, work=Path(folder), target=Path(folder, "mount"))
        run = backup.start(job, id="nightly")
        with suppress(RunFailedError):
            run.wait(timeout=60)
        show(run)
        print(run.node("alert").result)
        print(f"Still locked: {(job.work / 'backup.lock').exists()}\n")

        job.target.mkdir()
        run.resume()
        archive = run.wait(timeout=60)
        show(run)
        print(f"Stored {archive.name}; times packed: {run.node('pack').attempts}")


if __name__ == "__main__":
    main()
