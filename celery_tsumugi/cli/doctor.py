"""The `doctor` command. Each of its checks reads the public API, and yields findings to print."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, Literal, NamedTuple

import click
from rich.text import Text

from celery_tsumugi import (
    ConfigurationError,
    Flow,
    Kind,
    NodeStatus,
    Run,
    RunNotFoundError,
    RunState,
    StoreStatus,
    StoreUnavailableError,
    Tsumugi,
    WorkerStatus,
    Workflow,
)
from celery_tsumugi.cli import output
from celery_tsumugi.cli.arguments import load_tsumugi
from celery_tsumugi.cli.exits import Exit
from celery_tsumugi.cli.output import counted

_RUNS = 20
_NODES = 200
_LINES_PER_RUN = 5
_SIGNS = {
    "ok": ("✓", "green"),
    "note": ("·", "dim"),
    "warning": ("!", "yellow"),
    "problem": ("✗", "red"),
}


class Finding(NamedTuple):
    level: Literal["ok", "note", "warning", "problem"]
    message: str


class _Rule(NamedTuple):
    safe: tuple[str, ...]
    risk: str


_RULES = {
    ("Redis", "appendonly"): _Rule(
        ("yes",), "a crash of Redis loses all since its last snapshot; set it to yes"
    ),
    ("Redis", "appendfsync"): _Rule(
        ("always",), "a power cut loses the last writes, so nodes may repeat; set it to always"
    ),
    ("PostgreSQL", "fsync"): _Rule(("on",), "a power cut may corrupt the database; set it to on"),
    ("PostgreSQL", "synchronous_commit"): _Rule(
        ("on", "local", "remote_write", "remote_apply"),
        "a crash loses the last commits, so nodes may repeat; set it to on",
    ),
    ("SQLite", "journal_mode"): _Rule(
        ("wal",), "readers block the workers; keep the file on a local disk, where WAL works"
    ),
    ("SQLite", "synchronous"): _Rule(
        ("full", "extra"), "a power cut loses the last commits; set PRAGMA synchronous = FULL"
    ),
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
        counts = (counted(levels.count(level), level) for level in ("problem", "warning"))
        output.print_lines([*_lines(report), Text("\n" + ", ".join(counts))])
    ctx.exit((Exit.FAILED if "problem" in levels else Exit.OK).value)


def _examine(tsumugi: Tsumugi) -> dict[str, list[Finding]]:
    report: dict[str, list[Finding]] = {"store": []}
    eager = tsumugi.app.conf.task_always_eager
    if not eager:
        report["broker"] = list(_check_broker(tsumugi))
    try:
        report["store"] += _check_store(tsumugi.store_status())
        if not eager:
            live = tsumugi.workers()
            report["workers"] = list(_check_workers(tsumugi, live))
            report["flows"] = list(_check_flows(tsumugi, live)) if live else []
            report["waiting"] = list(_check_waiting(tsumugi)) or [Finding("ok", "nothing waits")]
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


def _check_store(status: StoreStatus) -> Iterator[Finding]:
    if status.kind == "memory":
        yield Finding("warning", "task_always_eager is set: runs live and end in one process")
        return
    yield Finding("ok", f"{status.kind} is reachable")
    for name, value in status.settings.items():
        if name == "appendfsync" and status.settings.get("appendonly") == "no":
            continue
        rule = _RULES.get((status.kind, name))
        if value is None:
            yield Finding("warning", f"{name} cannot be seen; check it on the server")
        elif name == "maxmemory-policy" and value.startswith("allkeys-"):
            yield Finding("problem", f"{name} is {value}: runs may be evicted; set noeviction")
        elif rule and value not in rule.safe:
            yield Finding("warning", f"{name} is {value}: {rule.risk}")
        else:
            yield Finding("ok", f"{name} is {value}")


def _check_broker(tsumugi: Tsumugi) -> Iterator[Finding]:
    try:
        with tsumugi.app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
    # Each transport has errors of its own.
    except Exception as error:
        yield Finding("problem", f"it cannot be reached: {error}")
    else:
        yield Finding("ok", "it is reachable")


def _check_workers(tsumugi: Tsumugi, live: Sequence[WorkerStatus]) -> Iterator[Finding]:
    namespace, queue = tsumugi.settings.namespace, tsumugi.settings.scheduler_queue
    if not live:
        cure = "start one with `celery -A proj worker`"
        yield Finding("problem", f"none is alive in the namespace {namespace!r}; {cure}")
        return
    for worker in live:
        yield Finding("ok", f"{worker.hostname} consumes {', '.join(sorted(worker.queues))}")
    if not any(queue in worker.queues for worker in live):
        cure = "add it to a worker's -Q, or set tsumugi_scheduler_queue"
        yield Finding("problem", f"none consumes the scheduler's queue {queue!r}; {cure}")


def _check_flows(tsumugi: Tsumugi, live: Sequence[WorkerStatus]) -> Iterator[Finding]:
    served = 0
    for _, flow in sorted(tsumugi.flows.items()):
        findings = list(dict.fromkeys(_check_flow(tsumugi, flow, live)))
        served += all(finding.level != "problem" for finding in findings)
        yield from findings
    if served:
        yield Finding("ok", f"workers serve {served} of {counted(len(tsumugi.flows), 'flow')}")


def _check_flow(
    tsumugi: Tsumugi, flow: Flow[Any, Any] | Workflow[Any, Any], live: Sequence[WorkerStatus]
) -> Iterator[Finding]:
    if isinstance(flow, Flow) and not any(flow.name in worker.flows for worker in live):
        yield Finding("problem", f"{flow.name}: no live worker has this flow; restart the workers")
    for node_id, queue in tsumugi.queues(flow).items():
        task = flow.shape.by_id[node_id].task
        able = [worker for worker in live if task in worker.tasks]
        if not able:
            yield Finding("problem", f"{flow.name}: no live worker has the task {task!r}")
        elif queue is None:
            yield Finding("note", f"{flow.name}: the queue of {task!r} depends on the input")
        elif not any(queue in worker.queues for worker in able):
            lack = f"no worker that has {task!r} consumes the queue {queue!r}"
            yield Finding("problem", f"{flow.name}: {lack}; start one with -Q {queue}")


def _check_waiting(tsumugi: Tsumugi) -> Iterator[Finding]:
    for name in tsumugi.paused():
        yield Finding("warning", f"{name} is paused; `unpause {name}` lets it go on")
    for limit in tsumugi.limits():
        if limit.waiting:
            use = f"{limit.in_use:,} of {limit.limit:,} in use"
            yield Finding("note", f"{limit.name}: {limit.waiting:,} waiting, {use}")
    for state in RunState.RUNNING, RunState.SCHEDULED:
        page = tsumugi.page_of_runs(state=state, limit=_RUNS, detail="none")
        for status in page.runs:
            if status.waiting_for:
                yield Finding("note", f"{status.id} waits for {status.waiting_for}")
            with suppress(RunNotFoundError):
                for line in islice(_waits(tsumugi.run(status.id)), _LINES_PER_RUN):
                    yield Finding("note", f"{status.id}: {line}")
        if page.next:
            rest = f"runs --state {state.lower()} --before {page.next}"
            yield Finding("note", f"older runs were not looked at; `{rest}` lists them")


def _working_nodes(run: Run[Any]) -> Iterator[NodeStatus]:
    """The declared nodes. A canvas only waits for its tasks, so they stand in its place."""
    for node in run.children(limit=_NODES, detail="none"):
        if node.kind is Kind.CHAIN and node.children:
            boxes = run.outline(node.id)
            yield from (box.node for box in boxes if not box.page_after)
        else:
            yield node


def _waits(run: Run[Any]) -> Iterator[str]:
    for node in _working_nodes(run):
        if node.open_children:
            # A sample, since there may be a million.
            children = run.children(node.id, limit=_NODES, detail="none")
            causes = Counter(child.waiting_for for child in children if child.waiting_for)
            line = f"{node.id} waits for {counted(node.open_children, 'child', 'children')}"
            yield line + "".join(f", some for {cause}" for cause, _ in causes.most_common(2))
        elif node.waiting_for:
            yield f"{node.id} waits for {node.waiting_for}"
