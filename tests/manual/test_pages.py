"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import dataclasses
import re
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

import celery_tsumugi
from celery_tsumugi import signals, testing
from celery_tsumugi.model.options import NodeOptions
from celery_tsumugi.model.settings import Settings
from tests.manual.pages import PAGES, ROOT, prose, python_blocks
from tests.manual.programs import output_of, worker_of

DOCS = ROOT / "docs"
# The README's flow runs in test_install.py.
ON_A_WORKER = [ROOT / "README.md", DOCS / "getting-started.md"]
EAGER = [page for page in PAGES if python_blocks(page) and page not in ON_A_WORKER]


def run_page(page, folder, status=0):
    command = sys.executable, "-m", "tests.manual.pages", page
    return output_of(*command, cwd=folder, status=status, PYTHONPATH=str(ROOT))


@pytest.mark.parametrize("page", EAGER, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    run_page(page, tmp_path)


def test_getting_started_runs_on_a_real_worker(tmp_path):
    with worker_of(DOCS / "getting-started.md", Path(sys.executable).parent, tmp_path) as rest:
        assert rest
        output_of(sys.executable, "-c", "\n".join(rest), cwd=tmp_path)


def test_a_wrong_example_is_reported_at_its_line_and_a_fragment_is_not_run(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "<!-- fragment: it would raise -->\n```python\n1 / 0\n```\n"
        "```python\nx = 1\n```\n"
        "```python\ndef test_x():\n    assert x == 2\n```\n"
    )
    output = run_page(page, tmp_path, status=1)
    assert 'page.md", line 10, in test_x' in output
    assert output.endswith("AssertionError\n")


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The relative ones, each as its text, its file and its anchor."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if not re.match(r"[a-z]+:", target):
            path, _, anchor = unquote(target).partition("#")
            yield target, (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = [
        target
        for target, file, anchor in links(page)
        if not file.exists() or (anchor and file.suffix == ".md" and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    linked = {file for _, file, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in DOCS.glob("*.md")} - linked == set()


def names_in(text):
    """The leading name of each piece of code."""
    return {re.match(r"\w*", code)[0] for code in re.findall(r"`([^`]+)`", text)}


def names_on(page):
    return names_in(prose(DOCS / page))


def test_the_reference_has_every_public_name():
    assert {*celery_tsumugi.__all__, *testing.__all__} - names_on("api.md") == set()


@pytest.mark.parametrize(
    ("name", "page"),
    [
        ("Tsumugi", "api.md"),
        ("Run", "api.md"),
        ("Selection", "api.md"),
        ("Step", "api.md"),
        ("Deps", "api.md"),
        ("Context", "existing-tasks.md"),
    ],
)
def test_every_public_method_is_described(name, page):
    public = {member for member in dir(getattr(celery_tsumugi, name)) if member[0] != "_"}
    assert public - names_on(page) == set()


def test_the_reference_has_every_field_of_a_status():
    rows = dict(re.findall(r"^\| `(\w+)` \|(.+)$", prose(DOCS / "api.md"), re.MULTILINE))
    for name in [*(n for n in celery_tsumugi.__all__ if n.endswith("Status")), "FanOut"]:
        fields = {field.name for field in dataclasses.fields(getattr(celery_tsumugi, name))}
        assert fields - names_in(rows[name]) == set(), name


def test_every_setting_option_and_signal_is_described():
    settings = {f"tsumugi_{field.name}" for field in dataclasses.fields(Settings)}
    assert settings - names_on("settings.md") == set()
    assert NodeOptions.__annotations__.keys() - names_on("existing-tasks.md") == set()
    assert set(signals.__all__) - names_on("runs.md") == set()
