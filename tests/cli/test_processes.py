"""What only a real process shows: imports, pipes, terminals and signals."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
import requests

import celery_tsumugi

HELP = """
import sys
from celery.bin.celery import celery
celery(["--help"], standalone_mode=False)
print(*sorted(name for name in sys.modules if name.startswith(tuple(sys.argv[1:]))))
"""


@contextmanager
def running(process):
    with process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def interruptible():
    """In a background job SIGINT is ignored. Children inherit that, but not a handler."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_other_celery_commands_load_next_to_nothing():
    heavy = "celery_tsumugi", "django_tsumugi", "pydantic", "rich", "sqlalchemy"
    printed = subprocess.check_output([sys.executable, "-c", HELP, *heavy], text=True)
    assert "Start, watch and steer" in printed
    loaded = printed.splitlines()[-1].split()
    assert loaded == ["celery_tsumugi", "celery_tsumugi.cli", "celery_tsumugi.cli.exits"]


def test_every_public_name_loads():
    for name in celery_tsumugi.__all__:
        assert getattr(celery_tsumugi, name).__name__.rpartition(".")[2] == name
    with pytest.raises(AttributeError, match="Draft"):
        celery_tsumugi.Draft  # noqa: B018


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_closed_pipe_is_quiet(cli, options):
    reader, writer = os.pipe()
    os.close(reader)
    with running(cli.spawn("flows", *options, stdout=writer)) as process:
        os.close(writer)
        assert process.stderr.read() == ""
        assert process.wait() == 141


def test_watch_redraws_a_terminal_until_the_end(cli):
    run = cli.start("approval")
    screen, terminal = pty.openpty()
    with (
        running(cli.spawn("watch", run.id, stdout=terminal)) as process,
        open(screen, "rb") as shown,
    ):
        os.close(terminal)
        next(line for line in shown if b"waits for the event" in line)
        run.send("approve", "granted")
        rest = b""
        # Linux reports the end of a terminal's output as an error.
        with suppress(OSError):
            while more := shown.read1():
                rest += more
        assert process.wait() == 0
    assert b"\x1b[2K" in rest
    assert b'"granted"' in rest


def test_an_interrupt_leaves_the_run_alone(cli, interruptible):
    run = cli.start("approval")
    with running(cli.spawn("watch", run.id)) as process:
        assert process.stdout.readline().startswith("RUNNING")
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == ""
        assert process.wait() == 130
    assert run.status().state == "RUNNING"


def test_the_dashboard_opens_at_the_printed_address(cli, interruptible):
    run = cli.start("approval")
    with running(cli.spawn("dashboard", "--port", "0")) as process, requests.Session() as browser:
        browser.trust_env = False
        address = process.stdout.readline().strip()
        site = address.partition("/?")[0]
        assert browser.get(site).status_code == 403
        assert "<title>Overview" in browser.get(address).text
        assert run.id in browser.get(f"{site}/django_tsumugi/run/").text
        with running(cli.spawn("dashboard", "--port", site.rpartition(":")[2])) as second:
            assert second.stderr.read().endswith("in use; try --port 0\n")
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0


def test_the_dashboard_names_the_missing_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "django", None)
    monkeypatch.delitem(sys.modules, "django_tsumugi.dashboard", raising=False)
    assert "celery-tsumugi[django]" in cli("dashboard", code=2).stderr
