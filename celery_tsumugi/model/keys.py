"""Names every key and cell of the store. With the records, this is the stored format.

Some names have words that the code no longer uses. They stay, so that stored runs open.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Literal, NamedTuple
from urllib.parse import quote

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.model.transaction import Cell, Member

TIMERS = "timers"
WORKERS = "workers"
BROKER = Cell("cluster", "broker")
CAPACITY = Cell("cluster", "capacity")
# The lanes that have members, and the names that are paused, for operators' pages.
LANES = "lanes"
PAUSED = "paused"
LATE_STARTS = "late-starts"
TERMINATION = "terminate"


class Ref(NamedTuple):
    """Names something that has a timer. `engine.decide` lists the kinds."""

    kind: str
    owner: str
    part: str = ""

    @property
    def name(self) -> str:
        # The owner goes last: only it may hold a bar.
        return f"{self.kind}|{self.part}|{self.owner}"

    @classmethod
    def parse(cls, name: str) -> "Ref":
        kind, part, owner = name.split("|", 2)
        return cls(kind, owner, part)


@lru_cache(maxsize=1024)
def timer(ref: Ref) -> Member:
    return Member(TIMERS, ref.name)


@lru_cache(maxsize=1024)
def escaped(text: str) -> str:
    """Users' text as part of a key."""
    return _short(quote(text, safe="", errors="surrogatepass"))


def _short(text: str) -> str:
    # SQL indexes bound the length of keys, and spawned nodes' ids have no bound.
    return text if len(text) <= 200 else f"{text[:100]}#{digest(text)}"


# A run's record and counters.


RunField = Literal[
    "record",
    "input",
    # Present while it is aborted, for its subflows to guard on.
    "aborted",
    # Counters: all nodes; unfinished declared nodes; those of them that are not `finally`;
    # failed declared nodes; failed children of fan-outs.
    "total",
    "open",
    "work",
    "failed",
    "failed children",
    # While it restarts: the fresh run's input and job, and the events that are sent to that.
    "restart",
    "early events",
    # What operators have done to it, and the epochs whose inputs a resume has replaced.
    "actions",
    "inputs",
    # When it was last resumed, and the milliseconds that it has waited for resumes.
    "resumed",
    "idle",
]


@lru_cache(maxsize=1024)
def run(run_id: str, field: RunField = "record") -> Cell:
    return Cell(f"run:{run_id}", field)


@lru_cache(maxsize=1024)
def count(run_id: str, state: str) -> Cell:
    return Cell(f"run:{run_id}", f"#{state}")


def earlier_input(run_id: str, epoch: int) -> Cell:
    return Cell(f"run:{run_id}", f"input {epoch}")


# What its nodes store; it may be huge.


def nodes(run_id: str) -> str:
    return f"nodes:{run_id}"


def _of_node(part: str, run_id: str, node_id: str) -> Cell:
    return Cell(f"nodes:{run_id}", f"{part}|{_short(node_id)}")


def _part(part: str) -> Callable[[str, str], Cell]:
    """Gives a function of a run's id and a node's. One commit asks for a cell many times."""
    return lru_cache(maxsize=512)(partial(_of_node, part))


node = _part("")
payload = _part("p")
result = _part("r")
history = _part("history")
progress = _part("progress")
send_state = _part("posting")
approval = _part("permit")
# Counts down the unfinished dependencies of a node that has several.
joined = _part("join")
open_children = _part("open")
window_slots = _part("seats")
# The epoch in which something at or below this node ended that no retry may repeat.
unrepeatable = _part("unrepeatable")
# Up to two of the queues that the node's children go to.
child_queues = _part("queues")
# Present if a clean-up has run at or below this declared node.
undone = _part("undone")


# The child that a suspended body names in its record, if it really waits for all its children.
awaits_all = _part("all")
# Why a task of a canvas has failed, as a `Cause`.
cause = _part("cause")
# Counts the children that were ignored, or that have ended their chain.
halted = _part("halted")
# The id under which its task ran, if that is not the one that we gave its message.
task_id = _part("task id")
# The milliseconds between its ends and its reopenings.
idle = _part("idle")
# The epoch at whose end an operator has marked it as completed.
marked = _part("marked")
# Present while a fan-out's failed children have arguments from an input that was replaced.
outdated = _part("outdated")
# What its completed subflow has added to the run's counts of failed and cancelled children.
failed_below = _part("below")


def moved(run_id: str, node_id: str, digest: str) -> Cell:
    """The child that had or gets the arguments with this digest, when a fan-out is listed anew."""
    return _of_node(f"moved:{digest}", run_id, node_id)


def attempt_epoch(run_id: str, node_id: str, slot: int) -> Cell:
    return _of_node(f"epoch:{slot}", run_id, node_id)


def step(run_id: str, node_id: str, step_generation: str, number: int) -> Cell:
    return _of_node(f"step:{step_generation}:{number}", run_id, node_id)


def log(run_id: str, node_id: str, slot: int | None = None) -> Cell:
    """A line in the ring of logs, or without ``slot`` the number of lines ever written."""
    return _of_node("log" if slot is None else f"log:{slot}", run_id, node_id)


def chunk(run_id: str, node_id: str, number: int) -> Cell:
    """Children that are staged and have no records yet."""
    return _of_node(f"chunk:{number}", run_id, node_id)


def event(run_id: str, name: str) -> Cell:
    return _of_node("event", run_id, escaped(name))


def event_waiters(run_id: str, escaped_name: str) -> str:
    return f"waiters:{run_id}|{escaped_name}"


def children(run_id: str, node_id: str) -> str:
    return f"children:{run_id}|{_short(node_id)}"


def failed_children(run_id: str, node_id: str) -> str:
    """The cancelled ones too."""
    return f"failed:{run_id}|{_short(node_id)}"


def cancelled_children(run_id: str, node_id: str) -> str:
    return f"cancelled:{run_id}|{_short(node_id)}"


def tolerance(run_id: str, node_id: str) -> Cell:
    """How many more children must fail for a `fail_fast` fan-out to give up."""
    return _of_node("tolerance", run_id, node_id)


def message(run_id: str, name: str) -> Cell:
    return Cell(f"mail:{run_id}", name)


def unread(run_id: str, topic: str | None = None) -> str:
    """The unread messages of a run, or of one topic, in the order of their posts."""
    return f"unread:{run_id}" if topic is None else f"unread:{run_id}|{escaped(topic)}"


def posted(run_id: str) -> str:
    """The ids of the posts, with their times."""
    return f"posted:{run_id}"


def added_members(run_id: str, group_id: str) -> str:
    """What ``add_to_chord`` has added to a group."""
    return f"added:{run_id}|{_short(group_id)}"


def links(run_id: str) -> str:
    """The links and errbacks that have not finished."""
    return f"links:{run_id}"


def stale_states(run_id: str) -> str:
    """The task ids whose states in Celery's result backend a resume would make untrue."""
    return f"stale-states:{run_id}"


def owned(run_id: str) -> str:
    """The keys of the run's other sets, so that deleting it needs no scan."""
    return f"owned:{run_id}"


def child_runs(run_id: str) -> str:
    return f"child-runs:{run_id}"


# Shared by all runs.


def shape(version: str, field: str = "text") -> Cell:
    return Cell(f"shape:{version}", field)


def plan(plan_id: str, page: str = "") -> Cell:
    """A page of a canvas's plan, or without ``page`` its lease."""
    return Cell(f"plan:{plan_id}", page)


def plan_tasks(plan_id: str) -> str:
    return f"plan-tasks:{plan_id}"


def task(celery_id: str) -> Cell:
    """The plan and the run that have this task or group."""
    return Cell("tasks", escaped(celery_id))


def index(flow: str | None = None, state: str | None = None) -> str:
    """Runs in the order of their start calls."""
    return f"runs:{state or ''}:{escaped(flow or '')}"


def group_index(group: str) -> str:
    return f"group:{escaped(group)}"


def tags(run_id: str) -> Cell:
    """Apart from the run, so that it still names the indexes once 0.1.0 has deleted that."""
    return Cell("tags", _short(run_id))


def tag_index(name: str, value: str) -> str:
    """With an empty name, the runs that have this value under any name."""
    return f"tag:{escaped(name)}={escaped(value)}"


def action(slot: int | None = None) -> Cell:
    """An entry in the ring of actions that no run keeps, or the number of all ever written."""
    return Cell("actions", "count" if slot is None else str(slot))


def lane(name: str, part: str) -> str:
    return f"lane:{part}:{name}"


def lane_limit(name: str) -> Cell:
    return Cell(f"lane:limit:{name}", "limit")


@lru_cache(maxsize=1024)
def paused(task: str) -> Member:
    return Member(PAUSED, task)


@lru_cache(maxsize=1024)
def urgent(task: str, queue: str) -> str:
    """Queued nodes that have a priority."""
    return f"urgent:{escaped(task)}:{escaped(queue)}"


def worker(boot: str, field: str = "pulse") -> Cell:
    return Cell(f"worker:{boot}", field)


def inbox(boot: str) -> str:
    return f"inbox:{boot}"


def termination(node: Ref, token: str) -> Ref:
    """In an inbox, it asks the worker to kill the body that runs under this token."""
    return Ref(TERMINATION, node.name, token)


def hides_arguments(task: str = "") -> Cell:
    """Whether the app has hidden the arguments of this task, or without one, of any task."""
    return Cell("reprs", escaped(task))


def served(flow: str) -> Cell:
    """The latest versions of a flow that any worker has had."""
    return Cell("served", flow)


def probe(destination: str) -> Cell:
    return Cell("markers", escaped(destination))


def schedules(flow: str) -> str:
    return f"schedules:{flow}"


def schedule(flow: str, schedule_id: str) -> Cell:
    return Cell(f"schedule:{flow}", schedule_id)


def firing(flow: str, schedule_id: str) -> Cell:
    return Cell(f"schedule:{flow}", f"firing|{schedule_id}")


def schedule_pause(flow: str, schedule_id: str) -> Cell:
    return Cell(f"schedule:{flow}", f"paused|{schedule_id}")


def claimed(ref: Ref) -> Cell:
    """The record that holds the token of a claim on a node or a schedule."""
    return (node if ref.kind == "node" else firing)(ref.owner, ref.part)


def event_readers(run_id: str, name: str) -> str:
    """The children that have read an event. A declared node's own record tells."""
    return f"readers:{run_id}|{escaped(name)}"
