"""`doctor`."""

from collections.abc import Iterator

import click
from rich.text import Text

from celery_tsumugi import ConfigurationError, StoreUnavailableError, Tsumugi
from celery_tsumugi.cli import checks, output
from celery_tsumugi.cli.arguments import load_tsumugi
from celery_tsumugi.cli.checks import Finding
from celery_tsumugi.cli.exits import Exit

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
    report = _examine(load_tsumugi())
    levels = [finding.level for findings in report.values() for finding in findings]
    if as_json:
        listed = [{"topic": topic, **f._asdict()} for topic in report for f in report[topic]]
        output.print_json({"ok": "problem" not in levels, "findings": listed})
    else:
        counts = (output.counted(levels.count(level), level) for level in ("problem", "warning"))
        output.print_lines([*_lines(report), Text("\n" + ", ".join(counts))])
    ctx.exit((Exit.FAILED if "problem" in levels else Exit.OK).value)


def _examine(tsumugi: Tsumugi) -> dict[str, list[Finding]]:
    report: dict[str, list[Finding]] = {"store": []}
    eager = tsumugi.app.conf.task_always_eager
    if not eager:
        report["broker"] = list(checks.broker(tsumugi))
    try:
        report["store"] += checks.store(tsumugi.store_status())
        if not eager:
            live = tsumugi.workers()
            report["workers"] = list(checks.workers(tsumugi, live))
            report["flows"] = list(checks.flows(tsumugi, live)) if live else []
            report["waiting"] = list(checks.waiting(tsumugi)) or [Finding("ok", "nothing waits")]
    except StoreUnavailableError as error:
        report["store"].append(Finding("problem", f"it is unavailable: {error}"))
    except ConfigurationError as error:
        # A store that evicts is both reported and refused.
        if all(finding.level != "problem" for finding in report["store"]):
            report["store"].append(Finding("problem", str(error)))
    return report


def _lines(report: dict[str, list[Finding]]) -> Iterator[Text]:
    for topic, findings in report.items():
        if findings:
            yield Text(topic.capitalize(), "bold")
        for level, message in findings:
            yield Text.assemble("  ", _SIGNS[level], " ", output.safe(message))
