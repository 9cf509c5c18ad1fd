"""The code of release 0.1.0, taken from this repository's history."""

import subprocess
from pathlib import Path

COMMIT = "0a7df82"
NAME = "release-0.1.0"

_HERE = Path(__file__).parent
_ROOT = _HERE.parents[1]


def is_in_history():
    command = ["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    return subprocess.run(command, cwd=_ROOT, capture_output=True).returncode == 0


def unpack(folder):
    """Gives a folder in which ``python -m`` finds it, its test support and this package."""
    root = Path(folder) / NAME
    root.mkdir()
    paths = ["celery_tsumugi", "tests/__init__.py", "tests/support", "tests/apps"]
    archive = subprocess.check_output(["git", "archive", COMMIT, *paths], cwd=_ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=root, check=True)
    (root / "tests" / "upgrade").symlink_to(_HERE)
    return root
