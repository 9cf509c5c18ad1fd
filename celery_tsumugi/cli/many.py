"""Lets `cancel`, `resume` and `delete` take the filters of `runs` in place of one run."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import click

from celery_tsumugi import Progress, Run, Selection
from celery_tsumugi.cli.arguments import (
    ERROR_TYPES_HINT,
    F,
    check_flow_name,
    filter_options,
    find_run,
    load_tsumugi,
)
from celery_tsumugi.cli.exits import Exit, Refusal
from celery_tsumugi.cli.output import counted, say

_REFUSALS_SHOWN = 20
_PAST = {"Cancel": "Cancelled", "Resume": "Resumed", "Delete": "Deleted"}


def run_or_filters(command: F) -> F:
    command = click.option("--yes", "-y", is_flag=True, help="With filters: do not ask.")(command)
    return click.argument("run_id", metavar="[RUN]", required=False)(filter_options(command))


def one_run(run_id: str | None, filters: Mapping[str, Any]) -> Run[Any] | None:
    """Gives None if the filters are meant."""
    # An empty shell variable must not select every run.
    if not (filters["search"] is None or filters["search"].strip()):
        raise Refusal("--search is empty")
    if (run_id is None) != any(value is not None for value in filters.values()):
        raise Refusal("give either a run's id, or filters such as --state failed. See --help.")
    return None if run_id is None else find_run(load_tsumugi(), run_id)


def act(verb: str, filters: Mapping[str, Any], yes: bool, piece: Callable[..., Progress]) -> None:
    tsumugi = load_tsumugi()
    selection = tsumugi.select(**filters)
    total, subflows = _count(selection, verb.lower())
    if subflows:
        say(f"Leaving out {counted(subflows, 'subflow')}; each goes only with its root run.")
    if not total:
        check_flow_name(tsumugi, filters["flow"])
        say("No runs match.")
        if filters["error_type"]:
            say(ERROR_TYPES_HINT)
        return
    say(f"{counted(total, 'run matches', 'runs match')}.")
    if not (yes or _is_confirmed(f"{verb} {'it' if total == 1 else 'them'}?")):
        raise Refusal("nothing was done; answer y, or add --yes")
    done, refused, cursor = 0, 0, None
    while True:
        progress = piece(selection, cursor=cursor)
        for reason in list(progress.refused.values())[: max(0, _REFUSALS_SHOWN - refused)]:
            say(f"Refused: {reason}")
        done, refused = done + len(progress.done), refused + len(progress.refused)
        if (cursor := progress.next) is None:
            break
        if progress.done or progress.refused:
            say(f"{done + refused:,} of {total:,}...")
    others = {"refused": refused, "changed meanwhile": total - done - refused}
    rest = "".join(f"; {count:,} {why}" for why, count in others.items() if count > 0)
    say(f"{_PAST[verb]} {counted(done, 'run')}{rest}.")
    if refused:
        click.get_current_context().exit(Exit.FAILED.value)


def _count(selection: Selection, action: str) -> tuple[int, int]:
    """Root runs, and subflows."""
    pieces = [selection.count(action)]
    while cursor := pieces[-1].next:
        pieces.append(selection.count(action, cursor=cursor))
    return sum(piece.count for piece in pieces), sum(piece.subflows for piece in pieces)


def _is_confirmed(question: str) -> bool:
    """Unlike `click.confirm`, it tells the end of the input from Ctrl-C."""
    click.echo(f"{question} [y/N] ", file=sys.stderr, nl=False)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
