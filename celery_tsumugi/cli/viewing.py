"""The commands that display one run or flow: `show`, `watch` and `graph`."""

import math
import time
from collections.abc import Iterator
from typing import Any, Literal

import click
from rich.live import Live
from rich.text import Text

from celery_tsumugi import NodeStatus, Run, RunState, RunStatus, StoreUnavailableError, Tsumugi
from celery_tsumugi.cli import details, output, tree
from celery_tsumugi.cli.arguments import (
    find_flow,
    find_run,
    load_tsumugi,
    run_argument,
    timeout_option,
)
from celery_tsumugi.cli.exits import Exit, Refusal
from celery_tsumugi.cli.outline import Branch, outline
from celery_tsumugi.cli.output import json_option
from celery_tsumugi.graphs import to_dot, to_mermaid, to_svg

_POLL = 0.25
_PAGE = 1000
_ENDS = {
    RunState.COMPLETED: Exit.OK,
    RunState.FAILED: Exit.FAILED,
    RunState.CANCELLED: Exit.CANCELLED,
}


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
        output.print_lines(details.of_node(status))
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
    output.print_lines([heading, *lines, Text(), *details.of_run(status)])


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
    statuses: list[NodeStatus] = []
    # Only a run's id has a colon.
    if ":" in name:
        run = find_run(tsumugi, name)
        nodes = run.graph
        for after in [None, *(node.id for node in nodes[_PAGE - 1 :: _PAGE])]:
            statuses += run.children(after=after, limit=_PAGE, detail="none")
    else:
        nodes = find_flow(tsumugi, name).shape.nodes
    if as_json:
        output.print_json({"nodes": nodes, "statuses": statuses})
        return
    if language == "svg":
        text = to_svg(nodes, statuses, title=name)
    else:
        text = (to_dot if language == "dot" else to_mermaid)(nodes, statuses)
    # All three formats are UTF-8, whatever the terminal's encoding.
    click.echo(text.encode(), nl=False)
