"""The commands that display one run or flow: `show`, `watch` and `graph`."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal

import click
from rich.live import Live
from rich.text import Text

from celery_tsumugi import (
    Box,
    Kind,
    NodeStatus,
    Run,
    RunNotFoundError,
    RunState,
    RunStatus,
    StoreUnavailableError,
    Tsumugi,
)
from celery_tsumugi.cli import output, tree
from celery_tsumugi.cli.arguments import (
    find_flow,
    find_run,
    load_tsumugi,
    run_argument,
    timeout_option,
)
from celery_tsumugi.cli.exits import Exit, Refusal
from celery_tsumugi.cli.output import brief, clock, first_line, json_option, safe
from celery_tsumugi.cli.tree import Branch, outline
from celery_tsumugi.graphs import to_dot, to_mermaid, to_svg

_POLL = 0.25
_PAGE = 1000
_ENDS = {
    RunState.COMPLETED: Exit.OK,
    RunState.FAILED: Exit.FAILED,
    RunState.CANCELLED: Exit.CANCELLED,
}
_LAST_ROWS = 50
_MAX_VALUE = 500


@click.command()
@run_argument
@click.option("--node", "node_id", metavar="NODE", help="Show this node's attempts, steps and log.")
@json_option
def show(run_id: str, node_id: str | None, as_json: bool) -> None:
    """Show a run, or one of its nodes."""
    tsumugi = load_tsumugi()
    run = find_run(tsumugi, run_id)
    detail: Literal["all", "own"] = "all" if as_json else "own"
    status = run.status(detail=detail) if node_id is None else run.node(node_id, detail=detail)
    if as_json:
        output.print_json(status)
    elif isinstance(status, NodeStatus):
        output.print_lines(_node_details(status))
        if status.kind in (Kind.CHAIN, Kind.GROUP):
            output.print_lines([Text(), *tree.draw_canvas(tsumugi, run, status)])
    else:
        _print_run(status, outline(tsumugi, run))


@click.command()
@run_argument
@timeout_option
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each change.")
@click.pass_context
def watch(ctx: click.Context, run_id: str, timeout: float | None, as_json: bool) -> None:
    """Follow a run until it ends."""
    tsumugi = load_tsumugi()
    run = find_run(tsumugi, run_id)
    console = output.console()
    if console.is_interactive and not as_json:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            for frame, (status, branch) in enumerate(_follow(run, timeout, tsumugi)):
                lines = tree.draw(status, branch, frame, console.height - 1)
                screen = Text("\n", no_wrap=True, overflow="ellipsis").join(lines)
                live.update(screen, refresh=True)
    else:
        before = None
        for status, _ in _follow(run, timeout):
            if status != before and status.state not in _ENDS:
                _print_change(status, as_json)
            before = status
    status = run.status(detail="own")
    if not as_json:
        _print_run(status, outline(tsumugi, run))
    elif status.state in _ENDS:
        output.print_json(status, indent=None)
    if status.state not in _ENDS:
        raise Refusal(f"run {run.id!r} has not finished", Exit.TIMED_OUT)
    ctx.exit(_ENDS[status.state].value)


def _follow(
    run: Run[Any], timeout: float | None, tsumugi: Tsumugi | None = None
) -> Iterator[tuple[RunStatus, Branch]]:
    """Polls until the run ends or time is up. With ``tsumugi`` it reads the nodes too."""
    give_up = time.monotonic() + (math.inf if timeout is None else timeout)
    in_outage = False
    while True:
        try:
            status = run.status(detail="none")
            branch = outline(tsumugi, run) if tsumugi else Branch()
        except StoreUnavailableError as error:
            if not in_outage:
                output.say(f"Waiting for the store. {error}")
            in_outage = True
        else:
            in_outage = False
            yield status, branch
            if status.state in _ENDS:
                return
        if time.monotonic() >= give_up:
            return
        time.sleep(_POLL)


def _print_change(status: RunStatus, as_json: bool) -> None:
    if as_json:
        output.print_json(status, indent=None)
    else:
        output.print_lines([Text("  ").join([output.state_of(status), tree.state_counts(status)])])


def _print_run(status: RunStatus, branch: Branch) -> None:
    heading, *lines = tree.draw(status, branch)
    if (console := output.console()).is_terminal:
        # A wrapped line would break the tree's guides.
        for line in lines:
            line.truncate(console.width, overflow="ellipsis")
    output.print_lines([heading, *lines, Text(), *_run_details(status)])


@click.command()
@click.argument("name", metavar="NAME|RUN")
@click.option(
    "--format",
    "language",
    type=click.Choice(["mermaid", "dot", "svg"], case_sensitive=False),
    default="mermaid",
    show_default=True,
)
@json_option
def graph(name: str, language: str, as_json: bool) -> None:
    """Draw a flow, or a run with its states."""
    tsumugi = load_tsumugi()
    run = _run_named(tsumugi, name)
    nodes = run.graph if run else find_flow(tsumugi, name).shape.nodes
    boxes: list[Box] = run.outline() if run else []
    if as_json:
        statuses: list[NodeStatus] = []
        for after in [None, *(node.id for node in nodes[_PAGE - 1 :: _PAGE])]:
            statuses += run.children(after=after, limit=_PAGE, detail="none") if run else ()
        output.print_json({"nodes": nodes, "statuses": statuses, "outline": boxes})
        return
    if language == "svg":
        text = to_svg(boxes or nodes, title=name)
    else:
        text = (to_dot if language == "dot" else to_mermaid)(boxes or nodes)
    # All three formats are UTF-8, whatever the terminal's encoding.
    click.echo(text.encode(), nl=False)


def _run_named(tsumugi: Tsumugi, name: str) -> Run[Any] | None:
    # A flow's name has no colon, and drawing one needs no store.
    if ":" in name:
        return find_run(tsumugi, name)
    with suppress(RunNotFoundError, StoreUnavailableError):
        return None if name in tsumugi.flows else tsumugi.run_of(name)
    return None


def _run_details(status: RunStatus) -> Iterator[Text]:
    yield from _facts(
        {
            "created": f"{clock(status.created_at)} UTC",
            "tags": output.listed(status.tags),
            "group": status.group,
            "parent": status.parent_id,
            "resumes": status.resumes,
            "restarts": status.restarts,
            "input": status.input is not None and brief(status.input, _MAX_VALUE),
            **{
                f"input before resume {each.replaced_in}": brief(each.input, _MAX_VALUE)
                for each in status.earlier_inputs
            },
            "result": status.result is not None and brief(status.result, _MAX_VALUE),
            "failed at": status.error_node,
        }
    )
    if status.actions:
        yield Text("\nActions", "bold")
        yield from output.aligned(map(output.action_row, status.actions[-_LAST_ROWS:]))
    yield from _error(status.error)


def _node_details(node: NodeStatus) -> Iterator[Text]:
    yield Text.assemble((safe(node.id), "bold"), "  ", output.state_of(node))
    children = f"{node.children:,}: {node.open_children:,} open, {node.failed_children:,} failed"
    if node.cancelled_children:
        children += f", {node.cancelled_children:,} cancelled"
    if node.skipped_children:
        children += f", {node.skipped_children:,} skipped"
    yield from _facts(
        {
            "task": node.task,
            "task id": node.task_id,
            "queue": node.queue,
            "waits for": node.waiting_for,
            "marked": node.is_marked and "as completed, by a resume",
            "child run": node.child_run_id,
            "children": node.children and children,
            "payload": node.payload and brief(node.payload, _MAX_VALUE),
            "progress": node.progress is not None and brief(node.progress, _MAX_VALUE),
            "result": node.result is not None and brief(node.result, _MAX_VALUE),
        }
    )
    sections: dict[str, list[tuple[str, ...]]] = {
        "Attempts": [
            (
                str(a.number),
                a.outcome,
                clock(a.started_at),
                a.worker or "",
                f"resume {a.resume}" if a.resume else "",
                "stands" if a.stands and len(node.history) > 1 else "",
                first_line(a.error),
            )
            for a in node.history
        ],
        "Steps": [(s.name, s.state, first_line(s.error) or brief(s.result)) for s in node.steps],
        "Log": [(clock(line.at), str(line)) for line in node.logs],
    }
    for title, rows in sections.items():
        if rows:
            cut = f" (the last {_LAST_ROWS} of {len(rows):,})" if rows[_LAST_ROWS:] else ""
            yield Text(f"\n{title}{cut}", "bold")
            yield from output.aligned(rows[-_LAST_ROWS:])
    yield from _error(node.error)


def _facts(facts: Mapping[str, object]) -> list[Text]:
    return output.aligned((Text(name, "dim"), str(fact)) for name, fact in facts.items() if fact)


def _error(error: str | None) -> Iterator[Text]:
    if error:
        summary, *traceback = map(safe, error.split("\n"))
        yield Text(f"\n{summary}", "red")
        yield from map(Text, traceback)
