"""The commands that print a table: `flows`, `runs` and `schedules`."""

from typing import Any

import click
from rich.text import Text

from celery_tsumugi import Flow, RunStatus, Workflow
from celery_tsumugi.cli import output
from celery_tsumugi.cli.arguments import find_flow, load_tsumugi, task_names
from celery_tsumugi.cli.exits import Refusal, did_you_mean
from celery_tsumugi.cli.output import clock, json_option


@click.command()
@json_option
def flows(as_json: bool) -> None:
    """List the flows and workflows."""
    found = [_summary(flow) for _, flow in sorted(load_tsumugi().flows.items())]
    if as_json:
        output.print_json(found)
    elif found:
        output.print_table(
            ("NAME", "KIND", "NODES", "INPUT"),
            (
                (f["name"], f["kind"], str(len(f["nodes"])), _input(f["input_schema"]))
                for f in found
            ),
        )
    else:
        output.say("No flows. The app must import their modules, or list them in `imports`.")


def _summary(flow: Flow[Any, Any] | Workflow[Any, Any]) -> dict[str, Any]:
    return {
        "name": flow.name,
        "kind": "flow" if isinstance(flow, Flow) else "workflow",
        "nodes": flow.shape.nodes,
        "input_schema": flow.input_schema(),
    }


def _input(schema: dict[str, Any]) -> str:
    if "properties" not in schema:
        return str(schema.get("type", "see --json" if schema else "any"))
    required = schema.get("required", ())
    return ", ".join(name if name in required else f"[{name}]" for name in schema["properties"])


@click.command()
@click.option("--flow", metavar="NAME", help="Only those of this flow, workflow or task.")
@click.option("--state", metavar="STATE", help="scheduled, running, completed, failed, cancelled.")
@click.option("--group", help="Only those of this group.")
@click.option("--limit", type=int, default=20, show_default=True, help="At most 1,000.")
@click.option("--before", metavar="RUN", help="Only those older than this run.")
@json_option
def runs(flow: str | None, state: str | None, as_json: bool, **filters: Any) -> None:
    """List runs, newest first."""
    tsumugi = load_tsumugi()
    page = tsumugi.page_of_runs(flow=flow, state=state and state.upper(), detail="none", **filters)
    if flow and not page.runs:
        known = {*tsumugi.flows, *task_names(tsumugi)}
        # Runs outlive the code of their flow.
        if flow not in known and not tsumugi.runs(flow=flow, limit=1, detail="none"):
            raise Refusal(f"no flow, workflow or task {flow!r}{did_you_mean(flow, known)}")
    if as_json:
        output.print_json(page)
        return
    if page.runs:
        headings = "RUN", "STATE", "CREATED (UTC)", "TIME", "NOTE"
        output.print_table(headings, map(_run_row, page.runs))
    if page.next:
        output.say(f"For older runs, add --before {page.next}")
    elif not page.runs:
        output.say("No runs.")


def _run_row(run: RunStatus) -> tuple[Text | str, ...]:
    took = output.elapsed(run.started_at, run.finished_at)
    return run.id, output.state_of(run), clock(run.created_at), took, _note(run)


def _note(run: RunStatus) -> str:
    if run.waiting_for:
        return f"waits for {run.waiting_for}"
    return output.first_line(run.error, 60) if run.error else output.broken_children(run)


@click.command()
@click.argument("name", required=False)
@json_option
def schedules(name: str | None, as_json: bool) -> None:
    """List the schedules, of all flows or of one."""
    tsumugi = load_tsumugi()
    names = sorted(tsumugi.flows) if name is None else [name]
    found = [schedule for each in names for schedule in find_flow(tsumugi, each).schedules()]
    if as_json:
        output.print_json(found)
    elif found:
        rows = (
            (s.flow, s.id, s.cron, s.tz, clock(s.next_run_at), str(s.skipped), s.last_run_id or "")
            for s in found
        )
        output.print_table(
            ("FLOW", "ID", "CRON", "ZONE", "NEXT (UTC)", "SKIPPED", "LAST RUN"), rows
        )
    else:
        output.say("No schedules.")
