"""mypy accepts the right calls in `typed_flows.txt`, and rejects those marked as wrong."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.cluster import ROOT


def test_mypy_rejects_exactly_the_wrong_lines(tmp_path):
    source = Path(__file__).with_name("typed_flows.txt").read_text()
    (tmp_path / "flows.py").write_text(source)
    report = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "flows.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
    ).stdout
    rejected = set(map(int, re.findall(r"^flows\.py:(\d+): error", report, re.MULTILINE)))
    wrong = {n for n, line in enumerate(source.splitlines(), 1) if line.endswith("# wrong")}
    assert rejected == wrong, report
