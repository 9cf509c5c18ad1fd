"""The commands that start, cancel, resume, send or post to, pause or move something."""

from difflib import get_close_matches
from typing import Any

import click

from celery_tsumugi import Kind, Run, RunCancelledError, RunFailedError
from celery_tsumugi.cli.arguments import (
    find_run,
    load_tsumugi,
    read_json,
    run_argument,
    task_names,
    timeout_option,
)
from celery_tsumugi.cli.exits import Exit, Refusal, did_you_mean
from celery_tsumugi.cli.output import broken_children, first_line, print_json, safe, say

_VALUE = "JSON|@FILE|-"
_wait_option = click.option("--wait", is_flag=True, help="Wait, and print the result as JSON.")


@click.command()
@click.argument("name")
@click.option("--input", "given", metavar=_VALUE, help="The input; - reads standard input.")
@click.option("--id", help="While a run with this id is kept, no second one starts.")
@click.option("--group", help="Runs of one group take turns.")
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
@run_argument
@click.option("--grace", type=float, metavar="SECONDS", help="Give running nodes only this long.")
def cancel(run_id: str, grace: float | None) -> None:
    """Cancel a run."""
    run = find_run(load_tsumugi(), run_id)
    run.cancel(grace)
    status = run.status(detail="none")
    reason = f", and waits for {status.waiting_for}" if status.waiting_for else ""
    say(f"{status.id} is {status.state}{reason}.")


@click.command()
@run_argument
@click.option("--from-node", metavar="NODE", help="Also redo this node and all after it.")
@_wait_option
@timeout_option
def resume(run_id: str, from_node: str | None, wait: bool, timeout: float | None) -> None:
    """Resume a failed run, keeping what has completed."""
    _check_timeout(wait, timeout)
    run = find_run(load_tsumugi(), run_id)
    run.resume(from_node)
    say(f"Resumed {run.id}.")
    if wait:
        _print_result(run, timeout)


@click.command()
@run_argument
@click.argument("event")
@click.option("--value", "given", metavar=_VALUE, help="The value; - reads standard input.")
def send(run_id: str, event: str, given: str | None) -> None:
    """Send an event to a run."""
    run = find_run(load_tsumugi(), run_id)
    run.send(event, read_json(given, "--value"))
    # Only a remark: a step may wait for any name.
    close = get_close_matches(event, [node.id for node in run.graph if node.kind is Kind.EVENT], 1)
    hint = f" No node has that name; did you mean {close[0]!r}?" if set(close) - {event} else ""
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
