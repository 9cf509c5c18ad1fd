"""What the contract says of `on_failure` and `fail_fast`."""

from celery_tsumugi.model import keys
from tests.simulator.model import FAILED


def _is_cancelled(run):
    return run.abort is not None and run.abort.reason == "the run was cancelled"


def has_failed_fast(run):
    return run.abort is not None and run.abort.reason.endswith("(fail_fast)")


def was_given_up(node):
    return node.error is not None and node.error.message.startswith("too many of its siblings")


def _declared(view):
    """The `on_failure` nodes, and the others."""
    nodes = [view.nodes[node_id] for node_id in view.record.shape.by_id]
    handlers = [node for node in nodes if node.declared.trigger == "on_failure"]
    return handlers, [node for node in nodes if node not in handlers]


def outlasts_abort(view, node):
    run, top = view.record, view.nodes[node.declared_id].declared
    if top.trigger == "on_failure":
        return not _is_cancelled(run)
    is_spared = run.first_failed in (top.id, *top.after * (top.trigger == "failure"))
    return top.trigger == "finally" or (has_failed_fast(run) and is_spared)


def check_start(monitor, view, node, name):
    run, check = view.record, monitor.check
    handlers, others = _declared(view)
    has_failure = any(other.state in FAILED for other in others)
    if node in handlers:
        rest = (n for n in view.nodes.values() if view.nodes[n.declared_id] in others)
        check(all(n.finished for n in rest), "on_failure began before the rest had ended:", name)
        check(run.abort or has_failure, "on_failure began with no failure:", name)
        told = monitor.payload(node)[1]
        check((told["node"], told["message"]) == (run.error_node, run.error.message), name, told)
        monitor.world.tally["on_failure nodes"] += 1
    check(run.abort or not (run.shape.fail_fast and has_failure), "it did not fail fast:", name)
    if node.fan_out and node.fan_out.fail_fast and len(view.executions[node.id]) == 1:
        # An earlier epoch's failures may not have been reopened yet.
        too_many = not run.epoch and _has_too_many(view, node.fan_out)
        is_first = not (node.failures or node.stalls or node.retries)
        check(not (too_many and is_first), "it began after its fan-out had given up:", name)


def _has_too_many(view, fan_out):
    children = view.children(view.nodes[fan_out.id])
    failed = sum(child.state in FAILED and not was_given_up(child) for child in children)
    return failed > fan_out.max_failures


def check_given_up(monitor, view, node, name):
    fan_out = view.nodes[node.declared_id].declared
    is_due = fan_out.fail_fast and (view.record.epoch or _has_too_many(view, fan_out))
    monitor.check(is_due, name, "its fan-out had no cause to give up")
    monitor.check(view.record.epoch or not node.attempts, name, "it had started")
    monitor.world.tally["children given up"] += 1


def check_end(monitor, view):
    run, check = view.record, monitor.check
    for node in _declared(view)[0]:
        # A restart is no end, and leaves them untouched.
        has_run = node.state not in (["PENDING"] if run.is_restarting else ["SKIPPED", "CANCELLED"])
        check(_is_cancelled(run) or has_run == (run.state == "FAILED"), run.id, "is", node.state)
    if has_failed_fast(run):
        check(f"{run.error_node!r} has" in run.abort.reason, run.id, "blames", run.error_node)
        monitor.world.tally["runs that failed fast"] += 1
    cancelled = [n for n in view.nodes.values() if n.state == "CANCELLED"]
    actual = sum(bool(node.fan_out or node.is_detached) for node in cancelled)
    # Those of its completed subflows count too.
    below = (monitor.memory.text(keys.failed_below(run.id, node_id)) for node_id in view.nodes)
    actual += sum(int(counts.split()[1]) for counts in below if counts)
    counted = int(monitor.memory.text(keys.run(run.id, "cancelled children")) or 0)
    check(actual == counted, run.id, "has", actual, "cancelled children and counts", counted)
