"""Each program of ``examples``, by its documented command."""

import os
import re
import signal
import subprocess
import sys
from collections import namedtuple

import pytest

from tests.manual.programs import output_of, started
from tests.support.servers import eventually, program

Counts = namedtuple("Counts", "finished failed hanging twice")


def example(name, *arguments, **options):
    return output_of(sys.executable, "-m", f"examples.{name}", *arguments, **options)


def states(output):
    return dict(re.findall(r"^ +([\w:]+) +([A-Z]{6,})\b", output, re.MULTILINE))


def test_the_demo_copes_with_odd_files(tmp_path):
    (tmp_path / "[bold]good \x1b.py").write_text("def small():\n    pass\n")
    (tmp_path / "broken.py").write_text("def (")
    (tmp_path / "empty").touch()
    (tmp_path / "binary").write_bytes(b"\0\xff\n")
    (tmp_path / os.fsdecode(b"caf\xe9.py")).write_text("def other(): pass\n")
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")

    # A broker in the user's environment must not be used.
    output = example("demo", tmp_path, CELERY_BROKER_WRITE_URL="memory://")

    assert states(output) == dict.fromkeys(
        ["list", "analyse", "longest", "problems", "report"], "COMPLETED"
    )
    assert "5/5" in output
    assert "Files: 4; bytes: 43; lines: 3; functions: 2" in output
    assert r"2 small in [bold]good \x1b.py" in output
    assert r"other in caf\udce9.py" in output
    assert "broken.py: SyntaxError" in output
    assert "is COMPLETED, with failed children: 1" in output


def test_the_demo_skips_both_branches_for_an_empty_folder(tmp_path):
    output = example("demo", tmp_path)
    assert states(output) == {
        "list": "COMPLETED",
        "analyse": "COMPLETED",
        "longest": "SKIPPED",
        "problems": "SKIPPED",
        "report": "COMPLETED",
    }
    assert "Files: 0; bytes: 0" in output


def test_the_demo_refuses_a_missing_folder(tmp_path):
    output = example("demo", tmp_path / "missing", status=2)
    assert output.endswith(f"cannot list {tmp_path}/missing: No such file or directory\n")
    assert "Starting" not in output


def live_processes():
    """Each as its id, its parent's and its group's."""
    ps = program("ps", "procps")
    table = subprocess.check_output([ps, "-A", "-o", "pid=,ppid=,pgid=,stat="], text=True)
    rows = (line.split() for line in table.splitlines())
    return [tuple(map(int, row[:3])) for row in rows if not row[3].startswith("Z")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_demo_leaves_nothing_behind(tmp_path, number):
    with started([sys.executable, "-m", "examples.demo"], TMPDIR=str(tmp_path)) as demo:
        assert demo.stdout.readline().startswith("Starting")
        assert demo.stdout.readline().startswith("Surveying")
        [worker] = [pid for pid, parent, _ in live_processes() if parent == demo.pid]
        # So that the run cannot finish first.
        os.killpg(worker, signal.SIGSTOP)
        os.killpg(demo.pid, number)
        output, _ = demo.communicate(timeout=60)

    # A shell shows these alike. Python ends by the signal if the interrupt came in an `exec`.
    assert demo.returncode in (128 + number, -number), output
    assert ("Interrupted." in output) == (number == signal.SIGINT)
    eventually(lambda: all(group != worker for _, _, group in live_processes()))
    assert list(tmp_path.glob("tsumugi-*")) == []


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("options", [(), ("--redis",)], ids=["sqlite", "redis"])
def test_killed_chords_hang_only_without_the_setting(options):
    if options:
        program("redis-server", "redis-server")
    output = example("chords", *options, timeout=380)
    rows = re.findall(r"^.{22} +(\d+) +(\d+) +(\d+) +(\d+)$", output, re.MULTILINE)
    plain, durable, resumed = (Counts(*map(int, row)) for row in rows)

    assert plain.hanging == 50 - plain.finished > 0
    assert (durable.finished + durable.failed, durable.twice) == (50, 0)
    assert resumed.finished == 50
    # Only what the two pool processes were running.
    assert resumed.twice <= 2


def test_the_crawler_fetches_each_page_once_and_retries_one():
    output = example("crawler")
    pages = ["", ":docs", ":docs:flows", ":docs:runs", ":blog", ":blog:hello"]
    assert states(output) == {f"home{page}": "COMPLETED" for page in pages}
    assert output.endswith("6 pages in 7 attempts\n")


def test_the_backup_alerts_unlocks_and_resumes():
    failed, resumed = example("backup").split("\n\n")
    assert failed.startswith("backup:nightly: FAILED")
    assert states(failed)["upload"] == "FAILED"
    assert "The backup failed: FileNotFoundError" in failed
    assert failed.endswith("Still locked: False")
    assert resumed.startswith("backup:nightly: COMPLETED")
    assert resumed.endswith("Stored backup.tar.gz; times packed: 1\n")


def test_onboarding_sends_each_mail_once():
    mails = re.findall(r"^To user .*", example("onboarding"), re.MULTILINE)
    assert sorted(mails) == ["To user 1: Welcome", "To user 2: Need a hand?", "To user 2: Welcome"]


def test_an_order_is_shipped_or_undone():
    assert example("order").splitlines() == [
        "fulfil:lamp: COMPLETED: reserved the lamp, charged 49.90, shipped the lamp",
        "fulfil:desk: COMPLETED: reserved the desk, charged 49.90, refunded 49.90, "
        "released the desk, declined",
        "fulfil:chair: CANCELLED: reserved the chair, charged 49.90, refunded 49.90, "
        "released the chair",
    ]
