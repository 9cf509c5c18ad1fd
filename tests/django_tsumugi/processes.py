"""Programs that need a Django configuration of their own, or none."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

from tests.support.cluster import ROOT
from tests.support.servers import eventually


def _environment(extra):
    return os.environ | {"PYTHONPATH": str(ROOT), "C_FORCE_ROOT": "1", **extra}


def python(*arguments, cwd=ROOT, **env):
    """Runs to a successful end, and gives the output."""
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=_environment(env), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@contextmanager
def background(*arguments, log, ready, cwd=ROOT, **env):
    """Waits until ``ready`` holds for the text of its log, and gives what that returned."""
    with open(log, "wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *map(str, arguments)],
            cwd=cwd,
            env=_environment(env),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def is_ready():
        assert process.poll() is None, log.read_text()
        return ready(log.read_text())

    try:
        yield eventually(is_ready, what=arguments)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text()[-5000:])
