"""What a new user gets from the last commit, in a fresh virtualenv outside the checkout."""

import sys

import pytest

from tests.manual.pages import ROOT
from tests.manual.programs import check_readme, output_of
from tests.support import servers

# These download packages.
pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def head():
    git = servers.program("git", "git")
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return output_of(git, "rev-parse", "HEAD").strip()


@pytest.fixture
def clone(head, tmp_path):
    folder = tmp_path / "clone"
    output_of("git", "clone", "--quiet", ROOT, folder)
    return folder


def install_and_run_the_readme(requirement, folder):
    programs = folder / "venv" / "bin"
    output_of(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    pip = sys.executable, "-m", "pip", "--python", programs / "python"
    output_of(*pip, "install", "--no-compile", requirement, cwd=folder, timeout=500)

    where = "import celery_tsumugi; print(celery_tsumugi.__file__)"
    assert output_of(programs / "python", "-c", where, cwd=folder).startswith(str(programs.parent))
    check_readme(programs, folder)


def test_the_readme_runs_from_a_wheel(clone, tmp_path):
    output_of(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, clone, timeout=500)
    [wheel] = tmp_path.glob("*.whl")
    install_and_run_the_readme(wheel, tmp_path)


def test_the_readme_runs_from_a_git_url(head, tmp_path):
    install_and_run_the_readme(f"git+{ROOT.as_uri()}@{head}", tmp_path)


def test_make_demo_runs_from_a_fresh_clone(clone):
    make = servers.program("make", "make")
    output = output_of(make, "demo", f"PYTHON={sys.executable}", cwd=clone, timeout=500)
    assert "Longest functions" in output
    assert " is COMPLETED" in output
    assert output.endswith("The worker has stopped.\n")
    assert output_of("git", "status", "--porcelain", cwd=clone) == ""
