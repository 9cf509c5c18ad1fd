"""Draws a run as a tree, one line to a node. It reads a bounded number, however large the run."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rich.text import Text

from celery_tsumugi import (
    Kind,
    NodeState,
    NodeStatus,
    NotFoundError,
    Run,
    RunStatus,
    StepStatus,
    Tsumugi,
)
from celery_tsumugi.cli import output
from celery_tsumugi.cli.output import STYLES, brief, counted, elapsed, first_line, safe

_BAR = 20
_STEPS = 8
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
# The node state that a step's state looks like. The others wait.
_STEP_STATES = {"done": "COMPLETED", "raised": "FAILED", "timed out": "FAILED"}
_ROUTINE = (NodeState.COMPLETED, NodeState.SKIPPED, NodeState.PENDING)
_DECLARED = 200
# Children, and the nodes of subflows, over the whole run.
_DESCENDANTS = 100
# A node with more children than this shows only some failed ones.
_ALL_SHOWN = 8
_FAILED = 5
_DEPTH = 4
# Nodes whose progress and steps are read.
_DETAILED = 30


@dataclass
class Branch:
    nodes: list[tuple[NodeStatus, "Branch"]] = field(default_factory=list)
    # Siblings that were not read.
    omitted: int = 0


def outline(tsumugi: Tsumugi, run: Run[Any]) -> Branch:
    nodes = run.children(limit=_DECLARED, detail="none")
    return _Reader(tsumugi).branch(run, nodes, len(run.graph), 0)


class _Reader:
    def __init__(self, tsumugi: Tsumugi) -> None:
        self._tsumugi = tsumugi
        self._rows = _DESCENDANTS
        self._details = _DETAILED

    def branch(self, run: Run[Any], nodes: list[NodeStatus], total: int, depth: int) -> Branch:
        rows = [(self._detailed(run, node), self._below(run, node, depth + 1)) for node in nodes]
        return Branch(rows, max(total - len(nodes), 0))

    def _detailed(self, run: Run[Any], node: NodeStatus) -> NodeStatus:
        # The only node of a workflow has nothing to show but its steps.
        wanted = node.state not in (NodeState.COMPLETED, NodeState.QUEUED) or len(run.graph) == 1
        if node.kind is Kind.TASK and node.attempts and wanted and self._details:
            self._details -= 1
            # A resume may have dropped it meanwhile.
            with suppress(NotFoundError):
                return run.node(node.id, detail="own")
        return node

    def _below(self, run: Run[Any], node: NodeStatus, depth: int) -> Branch:
        if depth <= _DEPTH and self._rows > 0:
            if node.children and (node.open_children or node.failed_children):
                failed = node.children > _ALL_SHOWN
                limit = min(_FAILED if failed else _ALL_SHOWN, self._rows)
                nodes = run.children(node.id, failed=failed, limit=limit, detail="none")
                self._rows -= len(nodes)
                return self.branch(run, nodes, node.children, depth)
            if node.child_run_id and node.state is not NodeState.COMPLETED:
                with suppress(NotFoundError):
                    child = self._tsumugi.run(node.child_run_id)
                    nodes = child.children(limit=self._rows, detail="none")
                    self._rows -= len(nodes)
                    return self.branch(child, nodes, len(child.graph), depth)
        return Branch()


class _Row(NamedTuple):
    cells: tuple[Text | str, ...]
    # Such rows are hidden first if the screen is too short.
    routine: bool


def draw(
    status: RunStatus, branch: Branch, frame: int | None = None, height: int | None = None
) -> list[Text]:
    """``frame`` numbers the redraws, for the spinners. ``height`` limits the lines."""
    running = STYLES["RUNNING"][0] if frame is None else _SPINNER[frame % len(_SPINNER)]
    rows = list(_rows(branch, [], "", running))
    head, foot = [*_heading(status)], [Text(), state_counts(status)]
    if height and (excess := len(head) + len(rows) + len(foot) - height) > 0:
        by_interest = sorted(range(len(rows)), key=lambda index: not rows[index].routine)
        hidden = set(by_interest[:excess])
        rows = [row for index, row in enumerate(rows) if index not in hidden]
        foot[0] = Text(f"… {counted(len(hidden), 'line')} hidden", "dim")
    return [*head, *output.aligned(row.cells for row in rows), *foot]


def state_counts(status: RunStatus) -> Text:
    return Text(" · ").join(
        Text(f"{count:,} {state.lower()}", STYLES[state][1])
        for state in NodeState
        if (count := status.counts.get(state))
    )


def _heading(status: RunStatus) -> Iterator[Text]:
    line = Text.assemble((safe(status.id), "bold"), "  ", output.state_of(status))
    if status.failed_children:
        failed = counted(status.failed_children, "failed child", "failed children")
        line.append(f" with {failed}", output.style_of(status))
    if status.started_at:
        line.append(f"  {elapsed(status.started_at, status.finished_at)}", "dim")
    yield line
    if status.waiting_for:
        yield Text(safe(f"waits for {status.waiting_for}"), "dim")


def _rows(branch: Branch, steps: list[StepStatus], indent: str, running: str) -> Iterator[_Row]:
    left = len(steps[-_STEPS:]) + len(branch.nodes) + bool(branch.omitted)

    def guide() -> tuple[str, str]:
        nonlocal left
        left -= 1
        return indent + ("├─ " if left else "└─ "), "dim"

    if earlier := len(steps[:-_STEPS]):
        yield _Row((Text(f"{indent}├─ … {counted(earlier, 'earlier step')}", "dim"),), True)
    for step in steps[-_STEPS:]:
        sign, style = STYLES[_STEP_STATES.get(step.state, "WAITING")]
        name = Text.assemble(guide(), (sign, style), " ", first_line(step.name, 40))
        note = Text(first_line(step.error), "red")
        yield _Row((name, Text(step.state, style), "", note), step.state == "done")
    for node, below in branch.nodes:
        sign = running if node.state is NodeState.RUNNING else STYLES[node.state][0]
        name = Text.assemble(guide(), (sign, output.style_of(node)), " ", safe(node.id))
        time = Text(elapsed(node.started_at, node.finished_at), "dim")
        routine = node.state in _ROUTINE and not node.failed_children
        yield _Row((name, output.state_of(node), time, Text("  ").join(_notes(node))), routine)
        yield from _rows(below, node.steps, indent + ("│  " if left else "   "), running)
    # A bar stands for children of which none is shown.
    if branch.omitted and branch.nodes:
        yield _Row((Text.assemble(guide(), (f"… {branch.omitted:,} more", "dim")),), True)


def _notes(node: NodeStatus) -> Iterator[Text]:
    if node.children:
        done = node.children - node.open_children - node.failed_children
        yield _bar(done, node.failed_children, node.children)
        yield Text(f"{done:,}/{node.children:,}")
        if node.failed_children:
            yield Text(f"{node.failed_children:,} failed", "red")
    elif node.progress is not None and node.state is NodeState.RUNNING:
        yield from _progress(node.progress)
    if node.attempts > 1:
        yield Text(f"attempt {node.attempts}", "yellow")
    if node.waiting_for and not node.open_children:
        yield Text(first_line(f"waits for {node.waiting_for}"), "dim")
    if node.error:
        yield Text(first_line(node.error), "dim" if node.state is NodeState.SKIPPED else "red")


def _progress(progress: object) -> list[Text]:
    match progress:
        case float() if 0 <= progress <= 1:
            return [_bar(progress, 0, 1), Text(f"{progress:.0%}")]
        case Mapping():
            done, total = progress.get("done"), progress.get("total")
            if isinstance(done, int) and isinstance(total, int) and 0 <= done <= total != 0:
                return [_bar(done, 0, total), Text(f"{done:,}/{total:,}")]
    return [Text(brief(progress, 60))]


def _bar(done: float, failed: int, total: int) -> Text:
    # One failure in a million still shows.
    red = max(int(_BAR * failed / total), bool(failed))
    green = max(int(_BAR * (done + failed) / total) - red, 0)
    return Text.assemble(
        ("━" * green, "green"), ("━" * red, "red"), ("─" * (_BAR - green - red), "dim")
    )
