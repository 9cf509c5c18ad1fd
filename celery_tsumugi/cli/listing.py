"""The commands that print a table: `flows`, `runs`, `summary`, `actions` and `schedules`."""

from typing import Any

import click
from rich.text import Text

from celery_tsumugi import Flow, FlowSummary, RunStatus, Workflow
from celery_tsumugi.cli import output
from celery_tsumugi.cli.arguments import (
    ERROR_TYPES_HINT,
    check_flow_name,
    filter_options,
    find_flow,
    load_tsumugi,
)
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
@filter_options
@click.option("--limit", type=int, default=20, show_default=True, help="At most 1,000.")
@click.option("--before", metavar="RUN", help="Only those older than this run.")
@json_option
def runs(as_json: bool, **filters: Any) -> None:
    """List runs, newest first."""
    tsumugi = load_tsumugi()
    page = tsumugi.page_of_runs(detail="none", **filters)
    if not page.runs:
        check_flow_name(tsumugi, filters["flow"])
    if as_json:
        output.print_json(page)
        return
    if page.runs:
        tagged = "TAGS" if any(run.tags for run in page.runs) else ""
        headings = "RUN", "STATE", "CREATED (UTC)", "TIME", tagged, "NOTE"
        output.print_table(headings, map(_run_row, page.runs))
    for run_id in page.partly_scanned:
        output.say(f"{run_id} is too large for all its nodes to be searched.")
    if page.scanned_to:
        output.say(f"Looked at {page.scanned:,} runs, back to {clock(page.scanned_to)} UTC.")
    if page.next:
        output.say(f"For older runs, add --before {page.next}")
    elif not page.runs:
        output.say("No runs.")
    if filters["error_type"] and not page.runs:
        output.say(ERROR_TYPES_HINT)


def _run_row(run: RunStatus) -> tuple[Text | str, ...]:
    took, tags = output.elapsed(run), output.first_line(output.listed(run.tags), 60)
    return run.id, output.state_of(run), clock(run.created_at), took, tags, _note(run)


def _note(run: RunStatus) -> str:
    if run.waiting_for:
        return f"waits for {run.waiting_for}"
    return output.first_line(run.error, 60) if run.error else output.broken_children(run)


@click.command()
@json_option
def summary(as_json: bool) -> None:
    """Count each flow's active, waiting and failed runs."""
    found = load_tsumugi().summary()
    if as_json:
        output.print_json(found)
        return
    headings = "FLOW", "ACTIVE", "WAITING", "FAILED", "RECENT ERRORS"
    output.print_table(headings, map(_summary_row, found))
    if unexamined := sum(each.unexamined for each in found):
        output.say(f"{unexamined:,} more are running, and were not told apart.")


def _summary_row(flow: FlowSummary) -> tuple[str, ...]:
    errors = ", ".join(f"{error.type} ({error.count:,})" for error in flow.errors)
    return flow.flow, f"{flow.active:,}", f"{flow.waiting:,}", f"{flow.failed:,}", errors


@click.command()
@click.option("--limit", type=int, default=20, show_default=True, help="At most 1,000.")
@json_option
def actions(limit: int, as_json: bool) -> None:
    """List who has deleted, paused or acted on many runs."""
    found = load_tsumugi().actions(limit)
    if as_json:
        output.print_json(found)
    elif found:
        rows = ((action.subject, *output.action_row(action)) for action in found)
        output.print_table(("SUBJECT", "TIME (UTC)", "BY", "ACTION", "DETAILS"), rows)
    else:
        output.say("No actions. `show RUN` lists those on one run.")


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
            (
                s.flow,
                s.id,
                s.cron,
                s.tz,
                "paused" if s.is_paused else clock(s.next_run_at),
                str(s.skipped),
                s.last_run_id or "",
            )
            for s in found
        )
        output.print_table(
            ("FLOW", "ID", "CRON", "ZONE", "NEXT (UTC)", "SKIPPED", "LAST RUN"), rows
        )
    else:
        output.say("No schedules.")
