"""What the contract allows when a body starts and when a run ends, whatever the faults."""

import json

from celery_tsumugi.model import keys
from celery_tsumugi.model.records import Capabilities, WorkerLease
from tests.simulator import failures, model
from tests.simulator.canvas_checks import is_in_canvas
from tests.simulator.canvases import PARTS
from tests.simulator.plans import AT_MOST_ONCE, TASKS

STEP_OVER = ("done", "raised", "timed out")


def check_start(monitor, view, node, name):
    run, check = view.record, monitor.check
    spec = _spec(monitor, view, node.id.partition(":")[0])
    goes_on = node.undoing or failures.outlasts_abort(view, node)
    check(not run.abort or goes_on, "claimed after an abort:", name)
    failures.check_start(monitor, view, node, name)
    if spec is None:
        return
    after = [view.nodes[node_id] for node_id in spec.after]
    check(all(other.finished for other in after), "claimed before its dependencies:", name)
    check(_is_wanted(monitor, view, spec), "claimed against its trigger or `when`:", name)
    if node.declared and node.task in TASKS:
        given, actual = monitor.payload(node)[1], [value(monitor, other) for other in after]
        check(given == actual, name, "was given", given, "in place of", actual)


def value(monitor, node):
    """What successors should see."""
    if node.state != "COMPLETED":
        return None
    if node.child_run:
        child = monitor.runs[node.child_run]
        return value(monitor, child.nodes[child.record.shape.result])
    if is_in_canvas(node):
        return monitor.canvases.value(monitor.runs[node.run.id], node)
    if node.kind != "fan_out":
        return monitor.result(node)
    children = {n.id.rpartition(":")[2]: n for n in monitor.runs[node.run.id].children(node)}
    failed = [key for key, child in children.items() if child.state in model.FAILED]
    results = [[key, value(monitor, n)] for key, n in children.items() if n.state == "COMPLETED"]
    failed = [key for key in failed if children[key].state != "CANCELLED"]
    collected = [results, failed] if node.declared.collect else [[], []]
    return [len(children), len(results), len(failed), *collected]


def check_end(monitor, view):
    """Also for a run that begins to restart, which would otherwise have completed."""
    run, check = view.record, monitor.check
    for node in view.nodes.values():
        name = f"{run.id} {node.id} is {node.state} ({node.error and node.error.summary}):"
        is_unneeded = run.is_restarting and node.is_handler
        check(node.finished or is_unneeded, name, "unfinished in a finished run")
        if monitor.is_marked(node):
            check((node.state, monitor.result(node)) == ("COMPLETED", "marked"), name, "marked")
            continue
        if spec := _spec(monitor, view, node.id):
            _check_decision(monitor, view, node, spec, name)
        if is_in_canvas(node):
            monitor.canvases.check_end(view, node, name)
        if node.finished and node.state != "SKIPPED":
            _check_work(monitor, view, node, name)
    failed = any(view.nodes[node_id].state in model.FAILED for node_id in run.shape.by_id)
    wanted = run.abort.state if run.abort else "FAILED" if failed else "COMPLETED"
    wanted = "FAILED" if failures.has_failed_fast(run) else wanted
    failures.check_end(monitor, view)
    state = "COMPLETED" if run.is_restarting else run.state
    check(state == wanted, run.id, "is", state, "and should be", wanted)
    check(run.state != "FAILED" or run.error, run.id, "failed with no error")
    lost = _failed_children(monitor, view)
    counted = int(monitor.memory.text(keys.run(run.id, "failed children")) or 0)
    check(lost == counted, run.id, "has", lost, "failed children and counts", counted)
    total = int(monitor.memory.text(keys.run(run.id, "total")))
    check(total == len(view.nodes), run.id, "has", len(view.nodes), "nodes and counts", total)


def is_orphaned(node):
    """Not merely by way of a child, whose place the message would name."""
    message = node.error.message if node.error and node.finished else ""
    return message.startswith("no live worker's code") and message.endswith("a new run.")


def check_nobody_had_the_code(monitor, node, name):
    """Workers with the flows may all have been down for long, while others were up."""
    memory = monitor.memory
    for boot in memory.sets.get(keys.WORKERS, ()):
        worker_lease = WorkerLease.unpack(memory.text(keys.worker(boot)))
        capabilities = Capabilities(*json.loads(memory.text(keys.worker(boot, "advert"))))
        able = capabilities.flows and (node.queue or "celery") in worker_lease.queues
        live = worker_lease.seen_at < node.finished_at < worker_lease.expires_at
        monitor.check(not (able and live), name, "was given up, though", boot, "has its code")


def _spec(monitor, view, node_id):
    flow = monitor.plan.flows.get(view.record.flow)
    return next((spec for spec in flow.nodes if spec.id == node_id), None) if flow else None


def _is_wanted(monitor, view, spec):
    after = [view.nodes[node_id] for node_id in spec.after]
    # To its successors, a node that has emptied its chain is as good as skipped.
    seen = [
        model.Node("SKIPPED" if n.halts and n.state == "COMPLETED" else n.state, n.upstream_failed)
        for n in after
    ]
    return model.fires(spec.trigger, seen) and (
        not spec.conditional
        or monitor.plan.admits(f"{view.path}/{spec.id}", [node.state.value for node in after])
    )


def _is_aborted(node):
    return _is_stopped(node) or _is_oversized(node)


def _is_past_a_workflows_deadline(monitor, view, node):
    parts = node.id.split(":")
    above = (view.nodes[":".join(parts[: n + 1])].task for n in range(len(parts)))
    has_one = "work" in above and monitor.plan.workflows["work"].options.get("deadline")
    return has_one and node.error.message == "workflow deadline exceeded"


def _is_stopped(node):
    reasons = "the run was cancelled", "run deadline exceeded"
    message = node.error.message if node.error else ""
    return message in reasons or message.endswith("has failed (fail_fast)")


def _lost_its_callbacks(node):
    return node.error is not None and node.error.message.startswith("its callbacks were")


def _is_oversized(node):
    return node.error is not None and "tsumugi_max_nodes" in node.error.message


def _check_decision(monitor, view, node, spec, name):
    run, wanted = view.record, _is_wanted(monitor, view, spec)
    if node.state == "SKIPPED":
        monitor.check(node.halts or not wanted, name, "it should have run")
    elif not (run.abort or _lost_its_callbacks(node) or (run.epoch and node.state == "COMPLETED")):
        monitor.check(wanted, name, "it should have been skipped")
    if not run.abort:
        monitor.check(not _is_stopped(node), name, "with no abort")
    elif spec.trigger == "finally" and run.started_at and not run.epoch:
        monitor.check(not _is_stopped(node), name, "`finally` must run")


def _check_work(monitor, view, node, name):
    check, children = monitor.check, [n for n in view.children(node) if not n.is_detached]
    failed = [child for child in children if child.state in model.FAILED and not child.awaited]
    most = node.declared.max_failures if node.kind == "fan_out" else 0
    too_many = most is not None and len(failed) > most
    child_run = node.child_run and monitor.runs[node.child_run].record
    check(not child_run or child_run.finished, name, "its subflow goes on")
    if node.state == "COMPLETED":
        check(node.work_done and not too_many, name, "it has not succeeded")
        check(not child_run or child_run.state == "COMPLETED", name, "its subflow is not")
        found = [child.id.rpartition(":")[2] for child in children if not child.awaited]
        is_planned = is_in_canvas(node) or found == _planned_children(monitor, view, node)
        check(is_planned, name, "its children are", found)
    elif _is_aborted(node) or _is_past_a_workflows_deadline(monitor, view, node):
        _check_clean_ups(monitor, view, node, name)
    elif failures.was_given_up(node):
        failures.check_given_up(monitor, view, node, name)
    elif child_run and not _lost_its_callbacks(node):
        check(child_run.state == node.state, name, "its subflow is", child_run.state)
    elif not too_many:
        check(_has_cause(monitor, view, node), name, "nothing accounts for that")


def _planned_children(monitor, view, node):
    if node.kind == "fan_out":
        spec = _spec(monitor, view, node.id)
        return [monitor.plan.key(spec, n) for n in monitor.plan.items(f"{view.path}/{node.id}")]
    is_task = node.kind == "task" and node.task in monitor.plan.spawners
    return list(monitor.plan.spawns(monitor.payload(node)[0])) if is_task else []


def _check_clean_ups(monitor, view, node, name):
    """Only a lost or a timed-out worker, time and again, excuses one."""
    history = monitor.memory.text(keys.history(view.record.id, node.id)) or ""
    if view.record.abort and not view.record.epoch and not node.work_done:
        steps = view.steps[node.id, node.step_generation]
        left = [step for step, (kind, _) in steps.items() if kind == "clean-up"]
        excused = '"lost"' in history or '"timed out"' in history or not node.abort
        monitor.check(not left or excused, name, "these clean-ups did not run:", left)


def _has_cause(monitor, view, node):
    executions, error = view.executions[node.id], node.error
    if node.state == "STALLED":
        source = node.declared or node.fan_out
        options = {**(source.options if source else {}), **(node.options or {})}
        is_repeated = node.task in ("work", "sturdy", *TASKS) and node.task not in AT_MOST_ONCE
        reruns = options.get("max_stalls", 3) if is_repeated else 0
        return monitor.world.tally["seeds with faults"] and len(executions) > reruns
    if node.state == "CANCELLED":
        return False
    if is_orphaned(node) or error.type in ("AttemptTimeoutError", "EventTimeoutError"):
        return True
    if _lost_its_callbacks(node):
        is_deadly = monitor.plan.has_deadly_callback(f"{view.path}/{node.id}")
        # The first callbacks of a subflow are called with those of its node.
        return is_deadly or node.kind == "subflow" or monitor.world.tally["seeds with faults"]
    if error.message in ("input", "over"):
        return monitor.plan.has_bad_callback(f"{view.path}/{node.id}")
    if error.type == "Reject":
        return executions[-1].raised
    planned = error.type in ("PlannedError", "PartError", "StepFailedError", "FinalStepError")
    tries = (TASKS | PARTS).get(node.task, 1)
    return planned and executions[-1].raised and len(executions) >= tries


def _failed_children(monitor, view):
    """Those of its completed subflows count too."""
    nodes = view.nodes.values()
    below = (monitor.runs[n.child_run] for n in nodes if n.child_run and n.work_done)
    own = sum(n.state in model.FAILED for n in nodes if n.fan_out or n.is_detached)
    return own + sum(_failed_children(monitor, child) for child in below)
