"""The `doctor` command. It prints `Tsumugi.findings`."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import click
from rich.text import Text

from celery_tsumugi import (
    Finding,
)
from celery_tsumugi.cli import output
from celery_tsumugi.cli.arguments import load_tsumugi
from celery_tsumugi.cli.exits import Exit
from celery_tsumugi.cli.output import counted

_SIGNS = {
    "ok": ("✓", "green"),
    "note": ("·", "dim"),
    "warning": ("!", "yellow"),
    "problem": ("✗", "red"),
}


@click.command()
@output.json_option
@click.pass_context
def doctor(ctx: click.Context, as_json: bool) -> None:
    """Check the store and the workers, and tell what waits."""
    findings = load_tsumugi().findings()
    levels = [finding.level for finding in findings]
    if as_json:
        output.print_json({"ok": "problem" not in levels, "findings": findings})
    else:
        counts = (counted(levels.count(level), level) for level in ("problem", "warning"))
        output.print_lines([*_lines(findings), Text("\n" + ", ".join(counts))])
    ctx.exit((Exit.FAILED if "problem" in levels else Exit.OK).value)


def _lines(findings: Sequence[Finding]) -> Iterator[Text]:
    for topic, of_topic in groupby(findings, lambda finding: finding.topic):
        yield Text(topic.capitalize(), "bold")
        for finding in of_topic:
            yield Text.assemble("  ", _SIGNS[finding.level], " ", output.safe(finding.message))
