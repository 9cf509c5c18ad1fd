"""Formats what `show` prints beside the tree: a run's details, or those of one node."""

from collections.abc import Iterator, Mapping

from rich.text import Text

from celery_tsumugi import NodeStatus, RunStatus
from celery_tsumugi.cli import output
from celery_tsumugi.cli.output import brief, clock, first_line, safe

_LAST = 50
_VALUE = 500


def of_run(status: RunStatus) -> Iterator[Text]:
    yield from _facts(
        {
            "created": f"{clock(status.created_at)} UTC",
            "group": status.group,
            "parent": status.parent_id,
            "resumes": status.resumes,
            "input": status.input is not None and brief(status.input, _VALUE),
            "result": status.result is not None and brief(status.result, _VALUE),
            "failed at": status.error_node,
        }
    )
    yield from _error(status.error)


def of_node(node: NodeStatus) -> Iterator[Text]:
    yield Text.assemble((safe(node.id), "bold"), "  ", output.state_of(node))
    children = f"{node.children:,}: {node.open_children:,} open, {node.failed_children:,} failed"
    yield from _facts(
        {
            "task": node.task,
            "queue": node.queue,
            "waits for": node.waiting_for,
            "child run": node.child_run_id,
            "children": node.children and children,
            "payload": node.payload and brief(node.payload, _VALUE),
            "progress": node.progress is not None and brief(node.progress, _VALUE),
            "result": node.result is not None and brief(node.result, _VALUE),
        }
    )
    sections: dict[str, list[tuple[str, ...]]] = {
        "Attempts": [
            (str(a.number), a.outcome, clock(a.started_at), a.worker or "", first_line(a.error))
            for a in node.history
        ],
        "Steps": [(s.name, s.state, first_line(s.error) or brief(s.result)) for s in node.steps],
        "Log": [(clock(line.at), str(line)) for line in node.logs],
    }
    for title, rows in sections.items():
        if rows:
            cut = f" (the last {_LAST} of {len(rows):,})" if rows[_LAST:] else ""
            yield Text(f"\n{title}{cut}", "bold")
            yield from output.aligned(rows[-_LAST:])
    yield from _error(node.error)


def _facts(facts: Mapping[str, object]) -> list[Text]:
    return output.aligned((Text(name, "dim"), str(fact)) for name, fact in facts.items() if fact)


def _error(error: str | None) -> Iterator[Text]:
    if error:
        summary, *traceback = map(safe, error.split("\n"))
        yield Text(f"\n{summary}", "red")
        yield from map(Text, traceback)
