"""Prints for all commands. Users' text must pass through `safe`, and is never read as markup."""

import io
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from itertools import zip_longest

import click
from rich.console import Console
from rich.text import Text

from celery_tsumugi import ActionStatus, Box, NodeStatus, RunStatus
from celery_tsumugi.plain import (
    largest_units,
    plain,
    plain_text,
    seconds_taken,
    shortened,
    tone_of,
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

# Control characters, line separators, and the marks that reorder a line.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# By state: its sign and its style.
STYLES = {
    "PENDING": ("·", "dim"),
    "SCHEDULED": ("○", "cyan"),
    "QUEUED": ("○", "cyan"),
    "RUNNING": ("●", "bright_blue"),
    "WAITING": ("◐", "magenta"),
    "COMPLETED": ("✓", "green"),
    "FAILED": ("✗", "red"),
    "STALLED": ("!", "red"),
    "CANCELLED": ("⊘", "yellow"),
    "SKIPPED": ("-", "dim"),
}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit with 1, which stands for a failed run.
        raise BrokenPipeError


def console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Not every encoding has our signs, or the user's text.
        sys.stdout.reconfigure(errors="replace")
    return _Console(no_color=click.get_current_context().obj.no_color or None)


def safe(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], plain_text(text))


def say(message: str) -> None:
    """Prints to standard error, so that a script does not capture it."""
    click.echo(safe(message), file=sys.stderr)


def print_json(value: object, indent: int | None = 2) -> None:
    click.echo(json.dumps(plain(value), indent=indent))


def print_lines(lines: Iterable[Text]) -> None:
    console().print(Text("\n").join(lines), soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Text | str]]) -> None:
    print_lines(aligned([[Text(heading, "bold") for heading in headings], *rows]))


def aligned(rows: Iterable[Sequence[Text | str]]) -> list[Text]:
    """Pads cells into columns, and drops empty ones. No cell is cut, so that ids can be copied."""
    table = [[Text(safe(c)) if isinstance(c, str) else c for c in row] for row in rows]
    columns = zip_longest(*table, fillvalue=Text())
    widths = [max(cell.cell_len for cell in column) for column in columns]
    lines = []
    for row in table:
        line = Text()
        for cell, width in zip(row, widths, strict=False):
            if width:
                line.append_text(cell).append(" " * (width - cell.cell_len + 2))
        line.rstrip()
        lines.append(line)
    return lines


def style_of(status: RunStatus | NodeStatus | Box) -> str:
    return "yellow" if tone_of(status) == "partial" else STYLES[status.state][1]


def state_of(status: RunStatus | NodeStatus | Box) -> Text:
    return Text(str(status.state), style_of(status))


def first_line(text: str | None, most: int = 200) -> str:
    return shortened(safe((text or "").partition("\n")[0]), most)


def brief(value: object, most: int = 200) -> str:
    return first_line(json.dumps(plain(value), ensure_ascii=False), most)


def broken_children(run: RunStatus | NodeStatus) -> str:
    """Such as ``1 failed child and 2 cancelled children``. It is empty if there are none."""
    counts = {"failed": run.failed_children, "cancelled": run.cancelled_children}
    return " and ".join(counted(n, f"{w} child", f"{w} children") for w, n in counts.items() if n)


def listed(pairs: Mapping[str, object]) -> str:
    """Such as ``order=1041 shop=eu``."""
    return " ".join(f"{k}={v if isinstance(v, str) else brief(v)}" for k, v in pairs.items())


def action_row(action: ActionStatus) -> tuple[str, ...]:
    return clock(action.at), action.by or "-", action.name, listed(action.details)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def clock(time: datetime | None) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}" if time else ""


def elapsed(status: RunStatus | NodeStatus) -> str:
    if (seconds := seconds_taken(status)) is None:
        return ""
    if seconds < 60:
        return f"{seconds:.1f}s"
    major, unit, minor, subunit = largest_units(seconds)
    return f"{major}{unit[0]}{minor:02}{subunit[0]}"
