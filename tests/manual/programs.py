"""Runs commands as a user would, and leaves no process behind."""

import os
import re
import shlex
import signal
import subprocess
from contextlib import contextmanager, suppress

from tests.manual.pages import ROOT, blocks, clean_environment, python_blocks
from tests.support import servers


@contextmanager
def started(command, cwd=ROOT, stdout=subprocess.PIPE, **environment):
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=clean_environment(**environment),
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                # An example stops its own worker on this signal.
                os.killpg(process.pid, signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(2)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def output_of(*command, cwd=ROOT, status=0, timeout=170, **environment):
    with started(command, cwd, **environment) as process:
        output, _ = process.communicate(timeout=timeout)
    assert process.returncode == status, output
    return output


@contextmanager
def worker_of(page, programs, folder):
    """Saves the page's first example under the name in its first line, and starts its worker.

    ``programs`` is the ``bin`` folder of a virtualenv. Gives the page's other examples.
    """
    module, *rest = (block.code for block in python_blocks(page) if not block.is_fragment)
    name = re.match(r"# (\w+\.py)\n", module)[1]
    shell = "".join(block.code for block in blocks(page, "sh"))
    command = shlex.split(re.search(r"^celery -A \w+ worker", shell, re.MULTILINE)[0])
    assert module.count('"redis://localhost"') == 2

    with servers.Redis() as redis, open(folder / "worker.log", "w") as log:
        (folder / name).write_text(module.replace("redis://localhost", redis.url))
        with started([programs / "python", "-m", *command, "-c", "2"], folder, log):
            try:
                yield rest
            except BaseException as error:
                error.add_note((folder / "worker.log").read_text())
                raise


def check_readme(programs, folder):
    readme = ROOT / "README.md"
    script, promised = re.search(r"^python (\S+) +# (.+)$", readme.read_text(), re.M).groups()
    with worker_of(readme, programs, folder) as other_examples:
        assert not other_examples
        assert output_of(programs / "python", script, cwd=folder) == f"{promised}\n"
