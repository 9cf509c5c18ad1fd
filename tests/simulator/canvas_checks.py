"""What the contract promises of canvases: their values, their links, and the result backend."""

import json
from collections import Counter
from unittest.mock import ANY

from celery_tsumugi.model import keys
from celery_tsumugi.model.args import decode_payload
from celery_tsumugi.model.canvas import ERRBACKS
from tests.simulator.canvases import PARTS, Model
from tests.simulator.model import FAILED

_BAD = ("FAILURE", "REVOKED")


def is_in_canvas(node):
    is_part = node.kind == "task" and node.task in (*PARTS, ERRBACKS)
    return bool(is_part or node.role or node.kind == "chain")


class CanvasChecks:
    def __init__(self, monitor):
        self.monitor, self.check, self.tally = monitor, monitor.check, monitor.world.tally
        self.canvases, self.results = monitor.plan.canvases, monitor.program.results
        self._called = Counter()

    def errback_called(self, task_id):
        self._called[task_id] += 1
        self.tally["errbacks called"] += 1

    def value(self, view, root):
        """Of a canvas, or of a part that is a plain node."""
        ending, _ = self._model(view, root)
        return ANY if ending.is_void else ending.value

    def _model(self, view, root):
        model = Model()
        if root.kind == "task":
            is_followed = bool(root.declared and view.record.shape.successors[root.id])
            return model.part(self.canvases.parts[self._name(root)], (), is_followed), model.given
        # Each canvas has parts of its own.
        names = (self._name(node) for node in _family(view, root) if node.task in PARTS)
        name = next(filter(None, names))
        return model.steps(self.canvases.whole[self.canvases.canvas_of[name]]), model.given

    def _payload(self, node):
        return self.monitor.memory.text(keys.payload(node.run.id, node.id))

    def _name(self, node):
        if node.role:
            return json.loads(json.loads(self._payload(node))["arguments"][1:])[1]["name"]
        return decode_payload(self._payload(node))[1]["name"]

    def _callbacks(self, node):
        text = json.loads(self._payload(node)).get("callbacks") if node.role else None
        return json.loads(text[1:]) if text else {}

    def part_started(self, node, name, given):
        view = self.monitor.runs[node.run.id]
        now = view.nodes.get(node.id)
        if now and now.token == node.token and not view.record.deleting:
            _, expected = self._model(view, _root(view, now))
            where = f"{node.run.id} {node.id} ({name})"
            self.check(name in expected, where, "runs, though it was cut off")
            self.check(given == expected.get(name), where, "was given", given, "of", expected)

    def node_changed(self, view, before, node, name):
        if node.kind != "task" or not is_in_canvas(node):
            return
        if before is None:
            view.links_owed[node.id] = 0
            view.done.discard(node.id)
        if node.state == "RUNNING" and not (before and before.state == "RUNNING"):
            self._check_claim(view, node, name)
        if before and before.shows_failure and not (node.shows_failure or node.finished):
            self._check_forgotten(view, node)
        succeeded = node.work_done and not (before and before.work_done)
        ended = node.finished and not (before and before.finished) and not node.work_done
        if node.role and (succeeded or (ended and node.state == "SKIPPED" and node.halts)):
            view.done.add(node.id)
        if succeeded and not node.is_replaced:
            view.links_owed[node.id] += "link" in self._callbacks(node)
        if ended:
            view.ended_at[node.id] = self.monitor.world.now
            self._note_errbacks(view, node, name)

    def _check_claim(self, view, node, name):
        self.check(node.id not in view.done, "a finished task runs again:", name)
        if source := node.source and view.nodes[node.source]:
            self.check(source.state == "COMPLETED", "claimed before the step ahead of it:", name)
        if not node.failures + node.retries + node.stalls and node.attempts == 1:
            delay = (node.options or {}).get("delay") or 0
            ready_at = source.finished_at if source else view.record.started_at
            self.check(
                self.monitor.world.now > ready_at + delay - 0.01, "its countdown was cut:", name
            )

    def _note_errbacks(self, view, node, name):
        callbacks = self._callbacks(node)
        if node.upstream_failed and "header_error" in callbacks:
            header = view.nodes[node.source]
            view.links_owed[node.id] += header.kind == "group" and header.state in FAILED
        elif node.state in ("FAILED", "STALLED") and "link_error" in callbacks:
            is_sent = any(errback["task"] == "sent" for errback in callbacks["link_error"])
            # A body that is late by itself raises too, so the tracer calls its errbacks.
            is_late = node.error.type == "AttemptTimeoutError" and node.blame.fault == "handled"
            has_raised = node.error.type == "PartError" or is_late
            view.links_owed[node.id] += is_sent or not has_raised
            if has_raised and any(each["task"] == "called" for each in callbacks["link_error"]):
                self.check(self._called[node.task_id], "its errback was not called:", name)

    def run_began(self, view):
        view.began_at = self.monitor.world.now
        for node in view.nodes.values():
            if node.is_runs_own_task and not (view.nodes["main"].finished or node.is_aside):
                self._check_forgotten(view, node)

    def _check_forgotten(self, view, node):
        """What is to run again must no longer show as failed."""
        entry = self.results.entries.get(node.task_id)
        if entry and entry.status in _BAD:
            is_late = entry.at > view.ended_at.get(node.id, 0)
            self.check(is_late, "a stale failure after a resume:", view.record.id, node.id)

    def check_end(self, view, node, name):
        if node.kind == "task":
            self.check(node.attempts or not node.started_at, name, "it has started with no attempt")
            self._check_links(view, node, name)
            self._check_backend(view, node, name)
        elif node.parent_id or view.record.plan:
            # Whatever has happened, each of its tasks needs a node for its result to end.
            count = json.loads(self._payload(node))["count"]
            self.check(node.children >= count, name, "has", node.children, "of its", count, "parts")
        waited_for = [child for child in view.children(node) if not child.is_detached]
        if node.state == "COMPLETED":
            is_sound = node.work_done and not any(child.is_broken for child in waited_for)
            self.check(is_sound, name, "it has not succeeded")
        if node.state == "SKIPPED" and node.role and not node.attempts:
            source = view.nodes[node.source]
            self.check(source.is_broken or source.halts, name, "it should have run")
        if node.state == "COMPLETED" and node is _root(view, node):
            self._check_whole(view, node, name)

    def _check_whole(self, view, root, name):
        self.tally["canvases completed"] += 1
        ending, given = self._model(view, root)
        family = [node for node in _family(view, root) if node.task in PARTS]
        ran = Counter(self._name(node) for node in family if node.attempts)
        self.check(max(ran.values()) == 1, name, "a part has two nodes:", ran)
        if not (view.was_aborted or any(node.is_broken for node in family)):
            self.check(ran.keys() == given.keys(), name, "has run", [*ran], "of", [*given])
        self.check(root.halts == ending.is_cut, name, "whether it was cut off is wrong")
        found = self.monitor.read_result(root)
        self.check(found == self.value(view, root), name, "gives", found, "not", ending.value)

    def _check_links(self, view, node, name):
        fired = sum(child.is_detached for child in view.children(node))
        owed = view.links_owed[node.id]
        if node.task != ERRBACKS:
            is_right = fired <= owed if view.was_aborted else fired == owed
            self.check(is_right, name, "has fired", fired, "links and errbacks, not", owed)
            self.tally["links and errbacks"] += fired
        elif node.state == "COMPLETED" and not view.was_aborted:
            callbacks = self._callbacks(failed := view.nodes[node.parent_id])
            ids = failed.task_id, callbacks.get("header_error", [None])[0]
            self.check(fired or any(map(self._called.get, ids)), name, "it has fired no errback")

    def _check_backend(self, view, node, name):
        entry = self.results.entries.get(node.task_id)
        status = entry.status if entry else "PENDING"
        if node.is_replaced or node.task == ERRBACKS or not (node.role or entry):
            return
        # A backend takes no guard. So it may show what an attempt stored just before it was given
        # up, or what a frozen process wrote long after it was asked to.
        writer = entry and self.monitor.by_token.get(entry.token)
        is_late = entry and entry.at > (
            view.began_at if status == "PENDING" else entry.asked_at + 1
        )
        if is_late or (writer and writer.given_up and status == "SUCCESS"):
            self.tally["states that no rule can mend"] += 1
            return
        if node.work_done:
            wanted = ["SUCCESS"]
        elif node.state == "SKIPPED" and not node.upstream_failed:
            # The last step of a replacement has the id of the replaced task, and as in Celery
            # keeps what that has stored.
            has_run = any(n.attempts and n.task_id == node.task_id for n in view.nodes.values())
            wanted = ["PENDING", "PROGRESS", "RETRY"] if has_run else ["PENDING"]
        else:
            wanted = {"CANCELLED": ["REVOKED"], "SKIPPED": _BAD}.get(node.state, ["FAILURE"])
            # Its body has raised while the run was being cancelled.
            if node.state == "CANCELLED" and writer:
                wanted = [*wanted, "FAILURE"]
            # It was cancelled before a resume that starts over had had its success forgotten.
            if view.began_at < view.resumed_at and entry and entry.at < view.resumed_at:
                wanted = [*wanted, "SUCCESS"]
        self.check(status in wanted, name, "the backend shows", entry, "and not", wanted)
        if node.work_done and node.task in PARTS and status == "SUCCESS":
            self.check(entry.result == self.monitor.result(node), name, "the backend has", entry)
        if node.state == "STALLED" and status == "FAILURE":
            self.check(entry.result["exc_type"] == "WorkerLostError", name, "is stored as", entry)


def _root(view, node):
    """The node of a flow, the child or the step that the canvas is."""
    while node.parent_id and is_in_canvas(parent := view.nodes[node.parent_id]):
        node = parent
    return node


def _family(view, root):
    return [n for n in view.nodes.values() if n is root or n.id.startswith(f"{root.id}:")]
