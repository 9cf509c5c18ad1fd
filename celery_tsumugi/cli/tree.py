"""Draws a run as a tree, one line to a node. It reads a bounded number, however large the run.

A canvas is no tree. Its lines are the boxes of its outline, and each names those that it follows.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rich.text import Text

from celery_tsumugi import (
    Box,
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
from celery_tsumugi.plain import COUNTS_NOTE, counts_of_children, title_of, worded_counts

_BAR = 20
_STEPS = 8
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
# The node state that a step's state looks like. The others wait.
_STEP_STATES = {"done": "COMPLETED", "raised": "FAILED", "timed out": "FAILED"}
_ROUTINE = (NodeState.COMPLETED, NodeState.SKIPPED, NodeState.PENDING)
_DECLARED = 200
# Children, and the nodes of subflows, over the whole run.
_DESCENDANTS = 100
# A node with more children than this shows only some failed or cancelled ones.
_ALL_SHOWN = 8
_FAILED = 5
_DEPTH = 4
# Nodes whose progress and steps are read.
_DETAILED = 30
# Nodes whose outline is read.
_OUTLINED = 20
_CANVAS = Kind.CHAIN, Kind.GROUP


@dataclass
class Branch:
    nodes: list[tuple[NodeStatus | Box, "Branch"]] = field(default_factory=list)
    # Siblings that were not read.
    omitted: int = 0

    @property
    def has_canvas(self) -> bool:
        return any(isinstance(shown, Box) or below.has_canvas for shown, below in self.nodes)


def outline(tsumugi: Tsumugi, run: Run[Any]) -> Branch:
    nodes = run.children(limit=_DECLARED, detail="none")
    branch = _Reader(tsumugi).branch(run, nodes, len(run.graph), 0)
    # The heading says all that the only node of a canvas would.
    is_canvas = [node.kind for node in nodes] == [Kind.CHAIN] and branch.nodes[0][1].nodes
    return branch.nodes[0][1] if is_canvas else branch


def draw_canvas(tsumugi: Tsumugi, run: Run[Any], node: NodeStatus) -> list[Text]:
    rows = _rows(_Reader(tsumugi).below(run, node, 0), [], "", STYLES["RUNNING"][0])
    return output.aligned(row.cells for row in rows)


class _Reader:
    def __init__(self, tsumugi: Tsumugi) -> None:
        self._tsumugi = tsumugi
        self._rows = _DESCENDANTS
        self._details = _DETAILED
        self._outlines = _OUTLINED

    def branch(self, run: Run[Any], nodes: list[NodeStatus], total: int, depth: int) -> Branch:
        return Branch(
            [(self._detailed(run, node), self.below(run, node, depth + 1)) for node in nodes],
            max(total - len(nodes), 0),
        )

    def below(self, run: Run[Any], node: NodeStatus, depth: int) -> Branch:
        boxes = self._boxes(run, node, depth)
        self._rows -= len(boxes)
        drawn = [self._box(run, box, depth) for box in boxes]
        if node.kind in _CANVAS:
            return Branch([*drawn])
        branch = self._children(run, node, depth, [f"{box.id}:" for box in boxes])
        return Branch([*branch.nodes, *drawn], branch.omitted)

    def _boxes(self, run: Run[Any], node: NodeStatus, depth: int) -> list[Box]:
        """Gives the canvases at and below a node."""
        # A fan-out has a task's name unless its children are canvases.
        may_have = node.children and not node.parent and (node.kind is Kind.TASK or not node.task)
        if (node.kind in _CANVAS or may_have) and depth <= _DEPTH and self._outlines:
            self._outlines -= 1
            with suppress(NotFoundError):
                boxes = run.outline(node.id) if self._rows > 0 else []
                is_fold = node.kind in _CANVAS and bool(boxes and boxes[0].counts)
                return [box for box in boxes if box.id != node.id or is_fold]
        return []

    def _box(self, run: Run[Any], box: Box, depth: int) -> tuple[Box, Branch]:
        if box.node.kind is Kind.TASK and box.state is NodeState.RUNNING:
            return replace(box, node=self._detailed(run, box.node)), Branch()
        is_open = box.node.kind is Kind.GROUP and _has_broken(box)
        return box, self._children(run, box.node, depth + 1, []) if is_open else Branch()

    def _detailed(self, run: Run[Any], node: NodeStatus) -> NodeStatus:
        # The only node of a workflow has nothing to show but its steps.
        wanted = node.state not in (NodeState.COMPLETED, NodeState.QUEUED) or len(run.graph) == 1
        if node.kind is Kind.TASK and node.attempts and wanted and self._details:
            self._details -= 1
            # A resume may have dropped it meanwhile.
            with suppress(NotFoundError):
                return run.node(node.id, detail="own")
        return node

    def _children(self, run: Run[Any], node: NodeStatus, depth: int, drawn: list[str]) -> Branch:
        """Leaves out those that have, or lead to, an id in ``drawn``."""
        if depth <= _DEPTH and self._rows > 0:
            if node.children and (
                node.open_children or node.failed_children or node.cancelled_children
            ):
                failed = node.children > _ALL_SHOWN
                limit = min(_FAILED if failed else _ALL_SHOWN, self._rows)
                nodes = run.children(node.id, failed=failed, limit=limit, detail="none")
                if failed and node.cancelled_children and (room := limit - len(nodes)):
                    nodes += run.children(node.id, cancelled=True, limit=room, detail="none")
                rest = [n for n in nodes if not any(d.startswith(f"{n.id}:") for d in drawn)]
                self._rows -= len(rest)
                return self.branch(run, rest, node.children - len(nodes) + len(rest), depth)
            if node.child_run_id and node.state is not NodeState.COMPLETED:
                with suppress(NotFoundError):
                    child = self._tsumugi.run(node.child_run_id)
                    nodes = child.children(limit=self._rows, detail="none")
                    self._rows -= len(nodes)
                    return self.branch(child, nodes, len(child.graph), depth)
        return Branch()


def _has_broken(box: Box) -> bool:
    return bool(box.counts.get("failed") or box.counts.get("cancelled"))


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
    head, foot = [*_heading(status)], [Text(), state_counts(status, branch)]
    if height and (excess := len(head) + len(rows) + len(foot) - height) > 0:
        by_interest = sorted(range(len(rows)), key=lambda index: not rows[index].routine)
        hidden = set(by_interest[:excess])
        rows = [row for index, row in enumerate(rows) if index not in hidden]
        foot[0] = Text(f"… {counted(len(hidden), 'line')} hidden", "dim")
    return [*head, *output.aligned(row.cells for row in rows), *foot]


def state_counts(status: RunStatus, branch: Branch | None = None) -> Text:
    line = Text(" · ").join(
        Text(f"{count:,} {state.lower()}", STYLES[state][1])
        for state in NodeState
        if (count := status.counts.get(state))
    )
    if status.has_canvas or (branch and branch.has_canvas):
        line.append(f"  ({COUNTS_NOTE})", "dim")
    return line


def _heading(status: RunStatus) -> Iterator[Text]:
    line = Text.assemble((safe(status.id), "bold"), "  ", output.state_of(status))
    if broken := output.broken_children(status):
        line.append(f" with {broken}", output.style_of(status))
    if status.started_at:
        line.append(f"  {elapsed(status)}", "dim")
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
    for shown, below in branch.nodes:
        box = shown if isinstance(shown, Box) else _as_box(shown)
        node, is_part = box.node, box.page_after is not None
        sign = running if box.state is NodeState.RUNNING else STYLES[box.state][0]
        name = Text.assemble(guide(), (sign, output.style_of(box)), " ", safe(box.id))
        if box is shown:
            name.append(f" {first_line(title_of(box), 40)}")
        time = Text("" if is_part else elapsed(node), "dim")
        routine = box.state in _ROUTINE and not _has_broken(box)
        notes = [*_counts(box), *(() if is_part else _notes(node, has_bar=bool(box.counts)))]
        notes += [Text(_sources(box.after), "dim")] if box.after else []
        yield _Row((name, output.state_of(box), time, Text("  ").join(notes)), routine)
        yield from _rows(below, node.steps, indent + ("│  " if left else "   "), running)
    # A bar stands for children of which none is shown.
    if branch.omitted and branch.nodes:
        yield _Row((Text.assemble(guide(), (f"… {branch.omitted:,} more", "dim")),), True)


def _as_box(node: NodeStatus) -> Box:
    return Box(node.id, node, node.state, node.task, (), None, "success", counts_of_children(node))


def _sources(ids: tuple[str, ...]) -> str:
    listed = ", ".join(ids) if len(ids) <= 2 else f"{ids[0]} … {ids[-1]}"
    return safe(f"after {listed}")


def _counts(box: Box) -> Iterator[Text]:
    done, failed, skipped = (box.counts.get(word, 0) for word in ("completed", "failed", "skipped"))
    skipped += box.counts.get("cancelled", 0)
    if total := done + failed + skipped + box.counts.get("unfinished", 0):
        yield _bar(done, failed, total, skipped)
    for words in worded_counts(box):
        yield Text(words, "red" if "failed" in words else "")


def _notes(node: NodeStatus, *, has_bar: bool) -> Iterator[Text]:
    if not has_bar and node.progress is not None and node.state is NodeState.RUNNING:
        yield from _progress(node.progress)
    if node.is_marked:
        yield Text("marked as completed", "yellow")
    if node.child_run_id and (broken := output.broken_children(node)):
        yield Text(broken, "yellow")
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


def _bar(done: float, failed: int, total: int, skipped: int = 0) -> Text:
    # One failure in a million still shows.
    red = max(int(_BAR * failed / total), bool(failed))
    green = max(int(_BAR * (done + failed) / total) - red, 0)
    grey = max(int(_BAR * (done + failed + skipped) / total) - green - red, 0)
    rest = "━" * grey + "─" * (_BAR - green - red - grey)
    return Text.assemble(("━" * green, "green"), ("━" * red, "red"), (rest, "dim"))
