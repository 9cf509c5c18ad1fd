"""Turns a command's arguments into the project's `Tsumugi`, a flow, a run or a JSON value."""

import getpass
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

import click

from celery_tsumugi import (
    Flow,
    InvalidInputError,
    Run,
    RunNotFoundError,
    Tsumugi,
    Workflow,
    acting_as,
)
from celery_tsumugi.cli.exits import Refusal, did_you_mean
from celery_tsumugi.plain import parse_json

F = TypeVar("F", bound=Callable[..., Any])

ERROR_TYPES_HINT = "`summary` lists the commonest error types of each flow."

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_RUNS_SEARCHED = 200
_MAX_TIMEOUT = 10**9


def _check_timeout(ctx: click.Context, option: click.Parameter, seconds: float | None) -> Any:
    """The API would refuse a bad timeout only after the run had been started."""
    if seconds is not None and not 0 <= seconds <= _MAX_TIMEOUT:
        raise click.BadParameter(f"give 0 to {_MAX_TIMEOUT:,} seconds")
    return seconds


run_argument = click.argument("run_id", metavar="RUN")
timeout_option = click.option(
    "--timeout",
    type=float,
    callback=_check_timeout,
    metavar="SECONDS",
    help="Stop waiting after this long. The run goes on.",
)


def read_time(ctx: click.Context, option: click.Parameter, text: str | None) -> datetime | None:
    return None if text is None else parse_time(text, UTC)


def parse_time(text: str, zone: tzinfo) -> datetime:
    """``zone`` is for a time that names no offset."""
    if ago := re.fullmatch(r"([0-9]{1,5})([smhd])", text):
        return datetime.now(UTC) - timedelta(seconds=int(ago[1]) * _UNITS[ago[2]])
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter(
            f"{text!r} is no time. Give one such as 2027-01-31 or 2027-01-31T09:30+01:00, "
            "or an age such as 90m or 2d"
        ) from None
    return time if time.tzinfo else time.replace(tzinfo=zone)


def read_pairs(ctx: click.Context, option: click.Parameter, given: Sequence[str]) -> Any:
    pairs = {name: value for name, sign, value in (p.partition("=") for p in given) if sign}
    if len(pairs) < len(given):
        raise click.BadParameter(f"give {option.metavar}, and each name once")
    return pairs or None


def tag_option(help: str) -> Callable[[F], F]:
    return click.option(
        "--tag", "tags", multiple=True, callback=read_pairs, metavar="NAME=VALUE", help=help
    )


_FILTERS = (
    click.option("--flow", metavar="NAME", help="Only those of this flow, workflow or task."),
    click.option(
        "--state",
        metavar="STATE",
        callback=lambda ctx, option, state: state and state.upper(),
        help="scheduled, running, completed, failed, cancelled.",
    ),
    click.option("--group", help="Only those of this group."),
    tag_option("Only those with this tag. It may be repeated."),
    click.option("--since", metavar="TIME", callback=read_time, help="Created then or later."),
    click.option("--until", metavar="TIME", callback=read_time, help="Created before then."),
    click.option(
        "--error-type", metavar="NAME", help="Failed with this exception, or a type from `summary`."
    ),
    click.option(
        "--waiting/--active", default=None, help="Unfinished, with no node at work or some."
    ),
    click.option(
        "--stalled",
        is_flag=True,
        callback=lambda ctx, option, on: on or None,
        help="With a stalled node.",
    ),
    click.option(
        "--search", metavar="TEXT", help="A tag's value, a task id, or part of a run's id."
    ),
)


def filter_options(command: F) -> F:
    for option in reversed(_FILTERS):
        command = option(command)
    return command


def check_flow_name(tsumugi: Tsumugi, flow: str | None) -> None:
    """For a filter that has matched nothing."""
    known = {*tsumugi.flows, *task_names(tsumugi)}
    # Runs outlive the code of their flow.
    if flow and flow not in known and not tsumugi.runs(flow=flow, limit=1, detail="none"):
        raise Refusal(f"no flow, workflow or task {flow!r}{did_you_mean(flow, known)}")


def load_tsumugi() -> Tsumugi:
    ctx = click.get_current_context()
    app = ctx.obj.app
    # As a worker does, for the flows in `imports`, `include` and Django's apps.
    app.loader.import_default_modules()
    if not isinstance(found := getattr(app, "tsumugi", None), Tsumugi):
        raise Refusal(
            "this Celery app has no Tsumugi; name yours, as in `celery -A proj tsumugi ...`, "
            "and put `tsumugi = Tsumugi(app)` in its module"
        )
    ctx.call_on_close(found.close)
    ctx.with_resource(acting_as(_os_user()))
    return found


def _os_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        # A container may run under a number that has no name.
        return f"uid {os.getuid()}"


def task_names(tsumugi: Tsumugi) -> set[str]:
    """Returns the names of the user's tasks, without Celery's and ours, which take signatures."""
    return {name for name in tsumugi.app.tasks if not name.startswith(("celery.", "tsumugi."))}


def find_flow(tsumugi: Tsumugi, name: str) -> Flow[Any, Any] | Workflow[Any, Any]:
    if name not in tsumugi.flows:
        raise Refusal(f"no flow or workflow {name!r}{did_you_mean(name, tsumugi.flows)}")
    return tsumugi.flows[name]


def find_run(tsumugi: Tsumugi, run_id: str) -> Run[Any]:
    """Takes a run's id, or the Celery id of a task or a group in its canvas."""
    try:
        return tsumugi.run(run_id)
    except RunNotFoundError:
        with suppress(RunNotFoundError):
            return tsumugi.run_of(run_id)
        if run_id in tsumugi.flows:
            raise Refusal(f"{run_id!r} is a flow; `runs --flow {run_id}` lists its runs") from None
        recent = [run.id for run in tsumugi.runs(limit=_RUNS_SEARCHED, detail="none")]
        close = [known for known in recent if known.partition(":")[2] == run_id]
        # Strict, since all ids of one flow are somewhat alike.
        close += get_close_matches(run_id, recent, n=1, cutoff=0.9)
        close += [known for known in recent if run_id and known.startswith(run_id)]
        if not close:
            raise
        raise Refusal(f"no run {run_id!r}; did you mean {close[0]!r}?") from None


def read_json(given: str | None, option: str) -> Any:
    """``given`` is JSON, ``@file``, or ``-`` for standard input."""
    if given is None:
        return None
    data: str | bytes
    hint = ""
    if given == "-":
        source, data = "standard input", sys.stdin.buffer.read()
    elif given.startswith("@"):
        source = repr(given[1:])
        try:
            data = Path(given[1:]).expanduser().read_bytes()
        except OSError as error:
            raise Refusal(f"cannot read {source}: {error.strerror}") from None
    else:
        source, data = option, given
        hint = """; write an object as '{"a": 1}', text as '"text"', and a file as @path"""
    try:
        return parse_json(data)
    except InvalidInputError as error:
        raise Refusal(f"{source} is not JSON: {error}{hint}") from None
