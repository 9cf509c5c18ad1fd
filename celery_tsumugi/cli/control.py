"""The commands that start, cancel, resume, delete, send or post to, pause or move something."""

from difflib import get_close_matches
from functools import partial
from typing import Any

import click

from celery_tsumugi import Kind, Run, RunCancelledError, RunFailedError, Selection
from celery_tsumugi.cli import many
from celery_tsumugi.cli.arguments import (
    find_run,
    load_tsumugi,
    read_json,
    read_pairs,
    run_argument,
    tag_option,
    task_names,
    timeout_option,
)
from celery_tsumugi.cli.exits import Exit, Refusal, did_you_mean
from celery_tsumugi.cli.output import (
    broken_children,
    first_line,
    print_json,
    print_table,
    safe,
    say,
)

_VALUE = "JSON|@FILE|-"
_wait_option = click.option("--wait", is_flag=True, help="Wait, and print the result as JSON.")


@click.command()
@click.argument("name")
@click.option("--input", "given", metavar=_VALUE, help="The input; - reads standard input.")
@click.option("--id", help="While a run with this id is kept, no second one starts.")
@click.option("--group", help="Runs of one group take turns.")
@tag_option("A key to find the run by. It may be repeated.")
@click.option("--priority", type=int, help="Higher starts first.")
@click.option("--delay", type=float, metavar="SECONDS", help="Begin this much later.")
@click.option("--deadline", type=float, metavar="SECONDS", help="Fail if it takes longer.")
@_wait_option
@timeout_option
def start(name: str, given: str | None, wait: bool, timeout: float | None, **options: Any) -> None:
    """Start a flow, a workflow or a task, and print the run's id."""
    _check_timeout(wait, timeout)
    tsumugi = load_tsumugi()
    if name not in (known := {*tsumugi.flows, *task_names(tsumugi)}):
        raise Refusal(f"no flow, workflow or task {name!r}{did_you_mean(name, known)}")
    run = tsumugi.start(name, read_json(given, "--input"), **options)
    if not run.created:
        say(f"{run.id} exists already; nothing new was started.")
    if not wait:
        click.echo(safe(run.id))
        return
    if run.created:
        say(f"Started {run.id}.")
    _print_result(run, timeout)


@click.command()
@many.run_or_filters
@click.option("--grace", type=float, metavar="SECONDS", help="Give running nodes only this long.")
@click.option("--terminate", is_flag=True, help="Kill the running tasks now.")
def cancel(
    run_id: str | None, grace: float | None, terminate: bool, yes: bool, **filters: Any
) -> None:
    """Cancel a run, or all that match."""
    if (run := many.one_run(run_id, filters)) is None:
        many.act(
            "Cancel", filters, yes, partial(Selection.cancel, grace=grace, terminate=terminate)
        )
        return
    run.cancel(grace, terminate=terminate)
    status = run.status(detail="none")
    reason = f", and waits for {status.waiting_for}" if status.waiting_for else ""
    say(f"{status.id} is {status.state}{reason}.")


@click.command()
@many.run_or_filters
@click.option("--from-node", metavar="NODE", help="Also redo this node and all after it.")
@click.option(
    "--complete",
    multiple=True,
    callback=read_pairs,
    metavar="NODE=JSON",
    help="Mark a failed or stalled node as completed, with this result. It may be repeated.",
)
@click.option("--input", "given", metavar=_VALUE, help="Replace the run's input.")
@click.option("--dry-run", is_flag=True, help="For one run: only list the nodes that would run.")
@_wait_option
@timeout_option
def resume(
    run_id: str | None,
    from_node: str | None,
    complete: dict[str, str] | None,
    given: str | None,
    dry_run: bool,
    wait: bool,
    timeout: float | None,
    yes: bool,
    **filters: Any,
) -> None:
    """Resume a failed run or all that match, keeping what has completed."""
    _check_timeout(wait, timeout)
    if (run := many.one_run(run_id, filters)) is None:
        if dry_run:
            raise Refusal(
                "--dry-run is for one run; give its id. `runs --state failed` with the same "
                "filters lists the runs that match."
            )
        if complete or given is not None or wait:
            raise Refusal("--complete, --input and --wait are for one run; give its id")
        many.act("Resume", filters, yes, partial(Selection.resume, from_node=from_node))
        return
    results = {n: read_json(text, f"--complete {n}") for n, text in (complete or {}).items()}
    options: dict[str, Any] = {} if given is None else {"input": read_json(given, "--input")}
    if dry_run:
        plan = run.preview_resume(from_node, complete=results, **options)
        rows = ((node.id, node.task or "", node.description) for node in plan)
        print_table(("NODE", "TASK", "ON A RESUME, IT"), rows)
        return
    run.resume(from_node, complete=results, **options)
    say(f"Resumed {run.id}.")
    if wait:
        _print_result(run, timeout)


@click.command()
@many.run_or_filters
def delete(run_id: str | None, yes: bool, **filters: Any) -> None:
    """Delete a finished run or all that match, for good."""
    if (run := many.one_run(run_id, filters)) is None:
        many.act("Delete", filters, yes, Selection.delete)
        return
    run.delete()
    say(f"Deleted {run.id}.")


@click.command()
@run_argument
@click.argument("event")
@click.option("--value", "given", metavar=_VALUE, help="The value; - reads standard input.")
def send(run_id: str, event: str, given: str | None) -> None:
    """Send an event to a run."""
    run = find_run(load_tsumugi(), run_id)
    awaited = run.awaited()
    run.send(event, read_json(given, "--value"))
    # Only a remark: a step may wait for any name later.
    declared = [node.id for node in run.graph if node.kind is Kind.EVENT]
    close = get_close_matches(event, [*awaited.events, *declared], 1)
    hint = f" No node has that name; did you mean {close[0]!r}?" if set(close) - {event} else ""
    if awaited.events and not close:
        hint = f" It waits for {', '.join(map(repr, awaited.events))}."
    say(f"Sent {event!r} to {run.id}.{hint}")


@click.command()
@run_argument
@click.argument("topic")
@click.option("--value", "given", metavar=_VALUE, help="The value; - reads standard input.")
@click.option("--id", help="A second message with this id is dropped.")
def post(run_id: str, topic: str, given: str | None, id: str | None) -> None:
    """Post a message to a run, for a step to receive."""
    run = find_run(load_tsumugi(), run_id)
    if run.post(topic, read_json(given, "--value"), id=id):
        say(f"Posted a message of {topic!r} to {run.id}.")
    else:
        say(f"{run.id} has had a message with the id {id!r} already; nothing new was posted.")


@click.command()
@click.argument("name")
def pause(name: str) -> None:
    """Start no more nodes of a task or workflow."""
    load_tsumugi().pause(name)
    say(f"Paused {name}. Nodes that are running go on.")


@click.command()
@click.argument("name")
def unpause(name: str) -> None:
    """Let a paused task or workflow go on."""
    load_tsumugi().unpause(name)
    say(f"Unpaused {name}.")


@click.command("move-broker")
def move_broker() -> None:
    """Tie the namespace to this app's broker."""
    load_tsumugi().move_broker()
    say("The namespace now belongs to this broker. Workers send again what the old one held.")


def _check_timeout(wait: bool, timeout: float | None) -> None:
    if timeout is not None and not wait:
        raise Refusal("--timeout limits the waiting, so it needs --wait")


def _print_result(run: Run[Any], timeout: float | None) -> None:
    try:
        result = run.wait(timeout)
    except RunFailedError as error:
        raise Refusal(first_line(str(error), 1000), Exit.FAILED) from None
    except RunCancelledError as error:
        raise Refusal(str(error), Exit.CANCELLED) from None
    except TimeoutError as error:
        raise Refusal(f"{error}; `doctor` tells what it waits for", Exit.TIMED_OUT) from None
    if broken := broken_children(run.status(detail="none")):
        say(f"It completed with {broken}.")
    print_json(result)
