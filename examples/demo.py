"""Surveys the files of a folder, on a real worker: ``python -m examples.demo [FOLDER]``.

list -> analyse (one child for each file) -> longest, if there are Python functions -> report
                                          -> problems, if a child failed             ->
"""

import argparse
import ast
import os
import sys
import sysconfig
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from celery import Celery
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from celery_tsumugi import Args, FlowBuilder, Node, NodeState, Run, RunState, Tsumugi, context
from examples.local import Worker, local_worker

MAX_FILES = 120
MAX_READ = 2**20
IGNORED = {"__pycache__", "node_modules", "site-packages"}

app = Celery("examples.demo")
tsumugi = Tsumugi(app)


@dataclass
class Facts:
    name: str
    size: int
    lines: int = 0
    functions: int = 0
    # The length in lines, and the name.
    longest_function: tuple[int, str] = (0, "")


def walk(folder: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(f for f in folders if f not in IGNORED and not f.startswith("."))
        for path in (Path(parent, name) for name in sorted(files)):
            # Not a pipe, a device or a broken link.
            if os.path.isfile(path):
                yield str(path.relative_to(folder))


@app.task
def list_files(folder: Path) -> list[str]:
    names = list(islice(walk(folder), MAX_FILES + 1))
    if len(names) > MAX_FILES:
        context().log(f"The folder has more files; the demo takes the first {MAX_FILES}.")
    return names[:MAX_FILES]


@app.task
def analyse(folder: Path, name: str) -> Facts:
    """Raises for a file that cannot be read or parsed, which fails this child only."""
    path = folder / name
    facts = Facts(name, path.stat().st_size)
    with path.open("rb") as file:
        content = file.read(MAX_READ + 1)
    if len(content) > MAX_READ or b"\0" in content:
        return facts
    facts.lines = len(content.splitlines())
    if path.suffix == ".py":
        functions = [
            ((node.end_lineno or node.lineno) - node.lineno + 1, node.name)
            for node in ast.walk(ast.parse(content))
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        ]
        facts.functions = len(functions)
        facts.longest_function = max(functions, default=(0, ""))
    return facts


@app.task
def find_longest(files: list[Facts]) -> list[str]:
    top = sorted(files, key=lambda file: file.longest_function, reverse=True)[:3]
    rows = [f"  {f.longest_function[0]:>5} {f.longest_function[1]} in {f.name}" for f in top]
    return ["Longest functions, in lines:", *rows]


@app.task
def list_problems(errors: dict[str, str]) -> list[str]:
    rows = [f"  {name}: {error.splitlines()[0]}" for name, error in islice(errors.items(), 5)]
    return [f"Could not analyse {len(errors)}:", *rows]


@app.task
def write_report(files: list[Facts], sections: list[str]) -> list[str]:
    size, lines = sum(file.size for file in files), sum(file.lines for file in files)
    functions = sum(file.functions for file in files)
    totals = f"Files: {len(files):,}; bytes: {size:,}; lines: {lines:,}; functions: {functions:,}"
    return [totals, *sections]


@tsumugi.flow(deadline=300)
def survey(f: FlowBuilder[Path]) -> Node[list[str]]:
    names = f.node("list", list_files, input=Args(f.input))
    each = f.fan_out(
        "analyse",
        analyse,
        over=names.result,
        input=Args(f.input, f.item),
        collect=True,
        # A file that cannot be read is left out of the report.
        max_failures=None,
        batch=10,
    )
    longest = f.node(
        "longest",
        find_longest,
        after=[each],
        when=lambda folder, d: any(file.functions for file in d[each].results.values()),
        input=lambda folder, d: Args([file for file in d[each].results.values() if file.functions]),
    )
    problems = f.node(
        "problems",
        list_problems,
        after=[names, each],
        when=each.result.failed,
        input=lambda folder, d: Args({d[names][int(k)]: e for k, e in d[each].errors.items()}),
    )
    return f.node(
        "report",
        write_report,
        after=[each, longest, problems],
        trigger="none_failed",
        input=lambda folder, d: Args(
            list(d[each].results.values()), [*(d.get(longest) or []), *(d.get(problems) or [])]
        ),
    )


def printable(text: object) -> str:
    """A file's name may hold control characters, or bytes that the terminal cannot show."""
    escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    return escaped.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)


def follow(run: Run[list[str]], worker: Worker, console: Console) -> None:
    columns = "analyse", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, auto_refresh=False) as progress:
        bar = progress.add_task("analyse", total=None)
        while True:
            finished = run.status(detail="none").finished_at
            node = run.node("analyse", detail="none")
            if node.children or finished:
                done = node.children - node.open_children
                progress.update(bar, total=node.children, completed=done)
            progress.refresh()
            if finished:
                return
            worker.check()
            time.sleep(0.1)


def print_outcome(run: Run[list[str]], console: Console) -> RunState:
    colours = {NodeState.COMPLETED: "green", NodeState.FAILED: "red"}
    table = Table("node", "state", "note", box=None)
    for node in run.children():
        note = (node.error or "").partition("\n")[0] or " ".join(node.logs)
        if node.children:
            note = f"{node.failed_children} of {node.children} failed"
        table.add_row(node.id, node.state, printable(note), style=colours.get(node.state, "dim"))
    console.print("", table, "")
    status = run.status()
    for line in status.result or ():
        console.print(printable(line), soft_wrap=True)
    failed = f", with failed children: {status.failed_children}" if status.failed_children else ""
    console.print(f"\nRun {run.id} is {status.state}{failed}", style="bold", soft_wrap=True)
    return status.state


def main() -> int:
    parser = argparse.ArgumentParser("python -m examples.demo", description="Surveys a folder.")
    library = sysconfig.get_path("stdlib")
    parser.add_argument("folder", nargs="?", default=library, help="default: Python's library")
    folder = Path(parser.parse_args().folder).absolute()
    try:
        os.scandir(folder).close()
    except OSError as error:
        parser.error(f"cannot list {printable(folder)}: {error.strerror}")

    console = Console(markup=False, emoji=False, highlight=False)
    try:
        console.print("Starting a Celery worker on a SQLite broker and backend")
        with local_worker(tsumugi) as worker:
            console.print(f"Surveying {printable(folder)}", soft_wrap=True)
            run = survey.start(folder)
            follow(run, worker, console)
            state = print_outcome(run, console)
    except KeyboardInterrupt:
        console.print("\nInterrupted. The worker has stopped.")
        return 130
    console.print("The worker has stopped.")
    return 0 if state is RunState.COMPLETED else 1


if __name__ == "__main__":
    sys.exit(main())
