"""Reads the manual's pages. ``python -m tests.manual.pages PAGE`` runs one page's examples.

The ``python`` blocks of a page run in order in one namespace, which starts with an eager ``app``
and its ``tsumugi``. Functions named ``test_*`` are then called. A block that cannot run has the
line ``<!-- fragment: REASON -->`` before it, and is only compiled.
"""

import os
import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_BLOCK = re.compile(
    r"^(?P<mark> *<!-- fragment\b[^\n]*-->\n+)?"
    r"(?P<indent> *)```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^(?P=indent)```$",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    language: str
    code: str
    line: int
    is_fragment: bool


def blocks(page, *languages):
    text = page.read_text()
    return [
        Block(
            match["language"],
            textwrap.dedent(match["code"]),
            text.count("\n", 0, match.start("code")) + 1,
            bool(match["mark"]),
        )
        for match in _BLOCK.finditer(text)
        if match["language"] in languages
    ]


def python_blocks(page):
    return blocks(page, "python", "py")


def prose(page):
    return _BLOCK.sub("", page.read_text())


def clean_environment(**additions):
    """Without what could lead a child process to another broker, or to the checkout's code."""
    ours = ("CELERY_", "DJANGO_", "PYTHONPATH", "VIRTUAL_ENV", "MAKE", "FOLDER", "FORCE_COLOR")
    return {k: v for k, v in os.environ.items() if not k.startswith(ours)} | additions


def run_eagerly(page):
    # These also reach an app that the page makes itself, and outrank the URLs that it gives.
    config = sys.modules["eager_config"] = ModuleType("eager_config")
    config.task_always_eager = True
    os.environ["CELERY_CONFIG_MODULE"] = "eager_config"
    os.environ["CELERY_BROKER_URL"] = "memory://"
    os.environ["CELERY_RESULT_BACKEND"] = "cache+memory://"

    from celery import Celery

    from celery_tsumugi import Tsumugi

    module = sys.modules["page"] = ModuleType("page")
    module.app = Celery("page")
    module.tsumugi = Tsumugi(module.app)
    for block in python_blocks(page):
        # Padded, so that a traceback shows the page's own lines.
        code = compile("\n" * (block.line - 1) + block.code, str(page), "exec")
        if not block.is_fragment:
            exec(code, vars(module))
    for name, value in list(vars(module).items()):
        if name.startswith("test_"):
            value()


if __name__ == "__main__":
    run_eagerly(Path(sys.argv[1]))
