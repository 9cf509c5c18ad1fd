"""The commands that pause, unpause or backfill a schedule."""

from zoneinfo import ZoneInfo

import click

from celery_tsumugi.cli.arguments import find_flow, load_tsumugi, parse_time
from celery_tsumugi.cli.output import counted, safe, say


@click.command("pause-schedule")
@click.argument("name")
@click.argument("id")
def pause_schedule(name: str, id: str) -> None:
    """Keep a flow's schedule from firing."""
    is_change = find_flow(load_tsumugi(), name).pause_schedule(id)
    say(f"Paused the schedule {id} of {name}." if is_change else "It was paused already.")


@click.command("unpause-schedule")
@click.argument("name")
@click.argument("id")
def unpause_schedule(name: str, id: str) -> None:
    """Let a paused schedule fire again."""
    is_change = find_flow(load_tsumugi(), name).unpause_schedule(id)
    say(f"Unpaused the schedule {id} of {name}." if is_change else "It was not paused.")


@click.command()
@click.argument("name")
@click.argument("id")
@click.argument("start")
@click.argument("end")
def backfill(name: str, id: str, start: str, end: str) -> None:
    """Start the runs that a schedule lacks between two times, and print their ids.

    A time with no offset is in the schedule's zone.
    """
    flow = find_flow(load_tsumugi(), name)
    # For an unknown schedule, `backfill` has the error.
    zone = ZoneInfo(next((each.tz for each in flow.schedules() if each.id == id), "UTC"))
    runs = flow.backfill(id, parse_time(start, zone), parse_time(end, zone))
    for run in runs:
        click.echo(safe(run.id))
    say(f"Started {counted(len(runs), 'run')}.")
