"""What the contract promises of messages, restarts, and the steps that a replay sees."""

import json
from collections import defaultdict
from copy import copy
from dataclasses import dataclass, field

from celery_tsumugi.body.attempt import current_attempt
from celery_tsumugi.model import keys
from celery_tsumugi.model.transaction import Range
from tests.simulator.talkers import restarts_of


@dataclass
class Mailbox:
    # By its cell, in the order of the commits: a message's topic, value and time.
    unread: dict = field(default_factory=dict)
    # Each call of `post` has a value of its own, which begins with its id if it has one.
    posted: list = field(default_factory=list)
    # The names of the events that were sent while the run restarted.
    early: set = field(default_factory=set)


@dataclass
class Steps:
    """Those of one node, until it starts over."""

    # By cell.
    records: dict = field(default_factory=dict)
    done: list = field(default_factory=list)
    due: dict = field(default_factory=dict)
    taken: dict = field(default_factory=dict)


class ConversationChecks:
    """Sees each commit after the monitor has."""

    def __init__(self, monitor):
        self.monitor, self.memory, self.world = monitor, monitor.memory, monitor.world
        self.check, self.tally = monitor.check, monitor.world.tally
        self._mailboxes, self._steps = defaultdict(Mailbox), defaultdict(Steps)
        # By token and step: when a receive times out, unless an earlier pass has stored a time.
        self._due = {}
        self._earlier, self._journals, self._awaiting_all = {}, {}, set()

    def mailbox(self, run):
        return self._mailboxes[run.id, run.nonce]

    def unread(self, run, topics):
        return [message for message in self.mailbox(run).unread.values() if message[0] in topics]

    def _steps_of(self, node):
        return self._steps[node.run.id, node.run.nonce, node.id, node.step_generation]

    def pass_began(self, attempt, path):
        node, journal = attempt.node, attempt.replay._journal
        if not (node.parent_id or node.run.shape.is_flow):
            self.check(restarts_of(path) == node.run.restarts, "a stale input:", node.run.id, path)
        self.tally["journals from the cache"] += id(journal) in self._journals
        self._journals[id(journal)] = journal
        now = self.monitor.runs[node.run.id].nodes.get(node.id)
        if now and now.token == attempt.token:
            records = self._steps_of(node).records
            found = journal.count, {name: step.kind for name, step in journal.latest.items()}
            stored = len(records), dict(records.values())
            self.check(found == stored, "a replay sees the steps", found, "and not", stored)

    def receiving(self, name, timeout):
        attempt = current_attempt.get()
        self._due[attempt.token, name] = attempt.now + (timeout or 0)

    def received(self, name, message):
        taken = self._steps_of(current_attempt.get().node).taken.get(name)
        self.check(taken == (message.topic, message.value), name, "gave", message, "not", taken)

    def returned_in_order(self, names):
        done = self._steps_of(current_attempt.get().node).done
        stored = [name for name in done if name in names]
        self.check(names == stored, "steps returned as", names, "but were stored as", stored)

    def post_returned(self, run, value, post_id, is_new):
        posted = self.mailbox(run).posted
        self.check(is_new == (value in posted), "post gave", is_new, "for", value, "of", posted)
        if not is_new:
            self.check(post_id in map(_id_of, posted), "a message was dropped:", value)
            self.tally["duplicate posts"] += 1

    def committed(self, transaction):
        removed, done = [], []
        for (key, name), text in transaction.cells.items():
            kind, _, run_id = key.partition(":")
            if (view := self.monitor.runs.get(run_id)) is None:
                continue
            part, _, node_id = name.partition("|")
            if kind == "mail" and text:
                self._posted(view.record, name, text)
            elif kind == "mail":
                removed.append((view.record, name))
            elif kind == "nodes" and part.startswith("step:"):
                done += self._step_stored(view.nodes[node_id], name, text)
            elif kind == "nodes" and not part and text:
                self._node_changed(view, view.nodes[node_id])
            elif kind == "run" and name == "early events" and text:
                self.mailbox(view.record).early |= set(json.loads(text))
            elif kind == "run" and name == "record":
                self._run_changed(view, transaction)
        self.check(len(removed) == len(done), "messages", removed, "left for the steps", done)
        for (run, cell), (node, name, value) in zip(removed, done, strict=False):
            self._taken(run, cell, node, name, value)
        for (key, name), score in transaction.members.items():
            if key == keys.TIMERS and score is None and name.startswith("event|"):
                self._check_wakes(self.monitor.runs[keys.Ref.parse(name).owner])

    def _check_wakes(self, view):
        """Only a timer counts, since a poster may die right after its commit."""
        run, timers = view.record, self.memory.sets.get(keys.TIMERS, ())
        for node in () if run.deleting else view.nodes.values():
            topics = [topic for topic, *_ in self.unread(run, node.awaits_topics)]
            refs = [node.ref, *(keys.Ref("event", run.id, f"@{topic}") for topic in topics)]
            will_wake = not topics or run.abort or any(ref.name in timers for ref in refs)
            self.check(will_wake, "nothing will wake", run.id, node.id, "for", topics)

    def _posted(self, run, cell, text):
        mailbox, (topic, value) = self.mailbox(run), json.loads(text.partition(" ")[2])
        self.check(not run.finished, "a finished run took a message:", run.id)
        self.check(_id_of(value) not in map(_id_of, mailbox.posted), "posted twice:", value)
        mailbox.posted.append(value)
        mailbox.unread[cell] = topic, value, self.world.now
        self.tally["posts during a restart"] += run.is_restarting

    def _step_stored(self, node, cell, text):
        """Gives the step if it has taken a message."""
        head, _, value = text.partition("\n")
        steps, (name, kind, at) = self._steps_of(node), json.loads(head)
        if cell in steps.records:
            self.check(steps.records[cell] == (name, kind), "a step was overwritten by", name)
            return []
        steps.records[cell] = name, kind
        if kind == "waiting":
            steps.due[name] = at
        elif kind == "timed out" and value and (node.token, name) in self._due:
            due = steps.due.pop(name, self._due[node.token, name])
            missed = [each for each in self._unread_for(node, name) if each[2] < due]
            self.check(not missed, name, "timed out, though these came in time:", missed)
            self.tally["receives that timed out"] += 1
        elif kind == "done":
            steps.done.append(name)
        return [(node, name, json.loads(value))] if kind == "done" and value[:1] == "[" else []

    def _unread_for(self, node, name):
        topics = self.monitor.plan.topics(self.monitor.payload(node)[0], name)
        return self.unread(node.run, topics)

    def _taken(self, run, cell, node, name, value):
        oldest = self._unread_for(node, name)[:1]
        message = self.mailbox(run).unread.pop(cell, None)
        self.check(message, "a message was taken twice:", value)
        self.check([message] == oldest, name, "took", message, "and not the oldest,", oldest)
        self.check(message and list(message[:2]) == value, name, "stored", value, "for", message)
        self._steps_of(node).taken[name] = tuple(value)
        self.tally["messages taken"] += 1

    def _node_changed(self, view, node):
        key = view.record.id, node.id
        if node.state == "WAITING" and (node.note or "").endswith("of step.parallel"):
            is_held_up = node.awaits_topics or node.awaits_events or node.due
            self.check(not is_held_up, *key, "waits for all its children, and for more")
            self._awaiting_all.add(key)
        elif key in self._awaiting_all:
            self._awaiting_all.remove(key)
            busy = [child.id for child in view.children(node) if not child.finished]
            self.check(node.abort or not busy, *key, "woke before its children had ended:", busy)
            self.tally["wakes for all children"] += 1

    def _run_changed(self, view, transaction):
        run = view.record
        before, asked = self._earlier.get((run.id, run.nonce), (run, None))
        if run.is_restarting and not before.is_restarting:
            asked = self._asked(view)
            self.check(asked, "it restarts unasked:", run.id)
        elif run.state == "COMPLETED" and not before.finished and run.flow == "work":
            self.check(not self._asked(view), "it has completed and not restarted:", run.id)
        if run.is_restarting or before.is_restarting:
            self.check(run.state == "RUNNING" or run.abort, "a restart has ended", run.id)
            self.check(run.finished or run.id not in transaction.notify, "wait() was woken")
            self.tally["aborts during a restart"] += bool(run.abort and not before.abort)
        if before.is_restarting and not run.is_restarting:
            self.check(run.restarts == before.restarts + 1, "a restart was not counted:", run.id)
            self.check(view.path == asked, run.id, "restarted with", view.path, "not", asked)
            self._check_fresh(run, transaction)
        self._earlier[run.id, run.nonce] = copy(run), asked

    def _asked(self, view):
        executions = view.executions["main"]
        return executions and executions[-1].restart

    def _check_fresh(self, run, transaction):
        memory, mailbox, nodes = self.memory, self.mailbox(run), keys.nodes(run.id)
        old = [name for name in memory.cells[nodes] if (nodes, name) not in transaction.cells]
        self.check(not old, "a restart has left", old)
        kept = [cell for cell in mailbox.unread if memory.text(keys.message(run.id, cell))]
        in_order = [name for name, _ in memory.range(Range(keys.unread(run.id), 1000))]
        self.check(kept == in_order == list(mailbox.unread), "a restart has lost messages:", run.id)
        lost = [name for name in mailbox.early if not memory.text(keys.event(run.id, name))]
        self.check(not lost, "a restart has lost the events", lost)
        if run.group and not run.finished:
            lane = run.group_lane.name if run.group_lane else f"group:{run.flow}:{run.group}"
            taken = memory.sets.get(keys.lane(lane, "taken"), ())
            self.check(run.ref.name in taken, "a restart has lost its place in its group:", run.id)
            self.tally["restarts in a group"] += 1
        self.tally["restarts"] += 1
        self.tally["restarts of subflows"] += bool(run.parent)
        self.tally["messages carried over"] += len(kept)
        self.tally["events sent during a restart"] += len(mailbox.early)
        mailbox.early.clear()


def _id_of(value):
    return value.partition(" ")[0]
