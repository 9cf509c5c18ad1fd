"""Checks the store, the broker and the workers, and tells what is stalled or waits."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from celery_tsumugi.api.flow import Flow, Workflow
from celery_tsumugi.api.operations import Operations
from celery_tsumugi.api.run import Run
from celery_tsumugi.api.status import Finding, NodeStatus, StoreStatus, WorkerStatus
from celery_tsumugi.errors import ConfigurationError, RunNotFoundError, StoreUnavailableError
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.states import NodeState, RunState

_RUNS = 20
_NODES = 200
_LINES_PER_RUN = 5
_PAGES_PER_RUN = 5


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


def examine(tsumugi: Operations, *, broker: bool, waits: bool) -> list[Finding]:
    """An unreachable or misconfigured store is a finding, and not an exception."""
    eager = tsumugi.app.conf.task_always_eager
    of_broker = list(_check_broker(tsumugi)) if broker and not eager else []
    of_store: list[Finding] = []
    rest: list[Finding] = []
    try:
        of_store += _check_store(tsumugi.store_status())
        if not eager:
            live = tsumugi.workers()
            rest += _check_workers(tsumugi, live)
            rest += _check_flows(tsumugi, live) if live else ()
            rest += _check_stalls(tsumugi)
            held = [*_check_holds(tsumugi), *(_check_waiting(tsumugi) if waits else ())]
            rest += held or [Finding("waiting", "ok", "nothing waits")] * waits
    except StoreUnavailableError as error:
        of_store.append(Finding("store", "problem", f"it is unavailable: {error}"))
    except ConfigurationError as error:
        # A store that evicts is both reported and refused.
        if all(finding.level != "problem" for finding in of_store):
            of_store.append(Finding("store", "problem", str(error)))
    return [*of_store, *of_broker, *rest]


def _check_store(status: StoreStatus) -> Iterator[Finding]:
    if status.kind == "memory":
        yield Finding(
            "store", "warning", "task_always_eager is set: runs live and end in one process"
        )
        return
    yield Finding("store", "ok", f"{status.kind} is reachable")
    for name, value in status.settings.items():
        if name == "appendfsync" and status.settings.get("appendonly") == "no":
            continue
        rule = _RULES.get((status.kind, name))
        if value is None:
            yield Finding("store", "warning", f"{name} cannot be seen; check it on the server")
        elif name == "maxmemory-policy" and value.startswith("allkeys-"):
            yield Finding(
                "store", "problem", f"{name} is {value}: runs may be evicted; set noeviction"
            )
        elif rule and value not in rule.safe:
            yield Finding("store", "warning", f"{name} is {value}: {rule.risk}")
        else:
            yield Finding("store", "ok", f"{name} is {value}")


def _check_broker(tsumugi: Operations) -> Iterator[Finding]:
    try:
        with tsumugi.app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
    # Each transport has errors of its own.
    except Exception as error:
        yield Finding("broker", "problem", f"it cannot be reached: {error}")
    else:
        yield Finding("broker", "ok", "it is reachable")


def _check_workers(tsumugi: Operations, live: Sequence[WorkerStatus]) -> Iterator[Finding]:
    namespace, queue = tsumugi.settings.namespace, tsumugi.settings.scheduler_queue
    if not live:
        cure = "start one with `celery -A proj worker`"
        yield Finding(
            "workers",
            "problem",
            f"none is alive in the namespace {namespace!r}; {cure}",
            "no worker",
        )
        return
    for worker in live:
        yield Finding(
            "workers", "ok", f"{worker.hostname} consumes {', '.join(sorted(worker.queues))}"
        )
    if not any(queue in worker.queues for worker in live):
        cure = "add it to a worker's -Q, or set tsumugi_scheduler_queue"
        yield Finding(
            "workers",
            "problem",
            f"none consumes the scheduler's queue {queue!r}; {cure}",
            "unserved queue",
            queue=queue,
        )


def _check_flows(tsumugi: Operations, live: Sequence[WorkerStatus]) -> Iterator[Finding]:
    served = 0
    for _, flow in sorted(tsumugi.flows.items()):
        findings = list(dict.fromkeys(_check_flow(tsumugi, flow, live)))
        served += all(finding.level != "problem" for finding in findings)
        yield from findings
    if served:
        yield Finding(
            "flows", "ok", f"workers serve {served} of {_counted(len(tsumugi.flows), 'flow')}"
        )


def _check_flow(
    tsumugi: Operations, flow: Flow[Any, Any] | Workflow[Any, Any], live: Sequence[WorkerStatus]
) -> Iterator[Finding]:
    problem = partial(Finding, "flows", "problem", flow=flow.name)
    if isinstance(flow, Flow) and not any(flow.name in worker.flows for worker in live):
        message = f"{flow.name}: no live worker has this flow; restart the workers"
        yield problem(message, "missing flow")
    for node_id, queue in tsumugi.queues(flow).items():
        task = flow.shape.by_id[node_id].task
        able = [worker for worker in live if task in worker.tasks]
        if not able:
            message = f"{flow.name}: no live worker has the task {task!r}"
            yield problem(message, "missing task", task=task)
        elif queue is None:
            message = f"{flow.name}: the queue of {task!r} depends on the input"
            yield Finding("flows", "note", message, flow=flow.name, task=task)
        elif not any(queue in worker.queues for worker in able):
            lack = f"no worker that has {task!r} consumes the queue {queue!r}"
            message = f"{flow.name}: {lack}; start one with -Q {queue}"
            yield problem(message, "unserved queue", task=task, queue=queue)


def _check_stalls(tsumugi: Operations) -> Iterator[Finding]:
    for state in RunState.RUNNING, RunState.FAILED:
        page = tsumugi.page_of_runs(state=state, stalled=True, limit=_RUNS, detail="none")
        for status in page.runs:
            about = partial(Finding, "stalled", "warning", flow=status.flow, run_id=status.id)
            with suppress(RunNotFoundError):
                nodes = list(islice(_stalled_nodes(tsumugi.run(status.id)), _LINES_PER_RUN))
                for node in nodes:
                    cure = "resume the run, or mark the node as completed if its work was done"
                    message = f"{status.id}: {node.id} has stalled; {cure}"
                    yield about(message, "stalled", task=node.task, node_id=node.id)
                if (more := status.counts[NodeState.STALLED] - len(nodes)) > 0:
                    others = _counted(more, "more stalled node" if nodes else "stalled node")
                    yield about(f"{status.id} has {others}", "stalled")
        if page.next:
            rest = f"runs --stalled --state {state.lower()} --before {page.next}"
            yield Finding("stalled", "note", f"older runs were not looked at; `{rest}` goes on")


def _stalled_nodes(run: Run[Any]) -> Iterator[NodeStatus]:
    parents: list[NodeStatus | None] = [None]
    for parent in islice(parents, _PAGES_PER_RUN):
        # The failed steps of a workflow are not listed as such.
        only_failed = bool(parent and parent.failed_children)
        parent_id = parent.id if parent else None
        for node in run.children(parent_id, failed=only_failed, limit=_NODES, detail="none"):
            if node.state is NodeState.STALLED:
                yield node
            elif node.children and (node.failed_children or node.state is NodeState.FAILED):
                parents.append(node)


def _check_holds(tsumugi: Operations) -> Iterator[Finding]:
    for name in tsumugi.paused():
        message = f"{name} is paused; `unpause {name}` lets it go on"
        yield Finding("waiting", "warning", message, "paused", task=name)
    for name, flow in sorted(tsumugi.flows.items()):
        for schedule in (each for each in flow.schedules() if each.is_paused):
            cure = f"`unpause-schedule {name} {schedule.id}` lets it fire"
            message = f"the schedule {schedule.id} of {name} is paused; {cure}"
            yield Finding("waiting", "warning", message, "paused schedule", flow=name)
    for limit in tsumugi.limits():
        if limit.waiting:
            use = f"{limit.in_use:,} of {limit.limit:,} in use"
            message = f"{limit.name}: {limit.waiting:,} waiting, {use}"
            yield Finding("waiting", "note", message, "limit")


def _check_waiting(tsumugi: Operations) -> Iterator[Finding]:
    for state in RunState.RUNNING, RunState.SCHEDULED:
        page = tsumugi.page_of_runs(state=state, limit=_RUNS, detail="none")
        for status in page.runs:
            about = partial(Finding, "waiting", "note", flow=status.flow, run_id=status.id)
            lines = []
            with suppress(RunNotFoundError):
                lines = list(islice(_waits(tsumugi.run(status.id)), _LINES_PER_RUN))
            # Otherwise it would only repeat what its nodes say.
            if status.waiting_for and not any(status.waiting_for in line for line in lines):
                yield about(f"{status.id} waits for {status.waiting_for}", "waits")
            yield from (about(f"{status.id}: {line}", "waits") for line in lines)
        if page.next:
            rest = f"runs --state {state.lower()} --before {page.next}"
            yield Finding("waiting", "note", f"older runs were not looked at; `{rest}` lists them")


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
            line = f"{node.id} waits for {_counted(node.open_children, 'child', 'children')}"
            yield line + "".join(f", some for {cause}" for cause, _ in causes.most_common(2))
        elif node.waiting_for:
            yield f"{node.id} waits for {node.waiting_for}"


def _counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
