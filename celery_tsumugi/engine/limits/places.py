"""The options in force for a node, and the lanes that they put it in."""

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits.lanes import WINDOW
from celery_tsumugi.model import keys
from celery_tsumugi.model.options import Options
from celery_tsumugi.model.packing import unknown
from celery_tsumugi.model.records import Hold, Lane, NodeRecord
from celery_tsumugi.model.shape import Kind


def options_of(draft: Draft, node: NodeRecord) -> Options:
    merged = dict(draft.definitions.policy(node.task) if node.policy is None else node.policy)
    if node.run.priority is not None:
        merged["priority"] = node.run.priority
    if source := node.declared or node.fan_out:
        merged.update(source.options)
    if node.options:
        merged.update(node.options)
    try:
        return Options(**merged)
    except TypeError:
        raise unknown("a node option") from None


def lanes_of(
    draft: Draft, node: NodeRecord, options: Options, *, to_send: bool = False
) -> tuple[Lane, ...]:
    """Those that are held for life come first; then from the narrowest to the widest."""
    lanes = []
    if (fan_out := node.fan_out) and fan_out.max_parallel:
        name = f"parallel:{node.run.id}|{fan_out.id}"
        lanes.append(Lane(name, fan_out.max_parallel, Hold.LIFE, f"max_parallel of {fan_out.id}"))
    if node.group_lane:
        lanes.append(node.group_lane)
    if node.kind is not Kind.TASK or node.work_done:
        return tuple(lanes)
    if to_send:
        # Its promise is the child's place in the window, so the claim leaves it.
        lanes += (lane for lane in node.lanes if lane.name.startswith(WINDOW))
    if (key := options.concurrency_key) is not None:
        name = f"key:{keys.escaped(node.task)}:{keys.escaped(key)}"
        label = f"concurrency_key {key!r} of {node.task}"
        lanes.append(Lane(name, options.key_concurrency, Hold.ATTEMPT, label))
    if options.concurrency:
        lanes.append(concurrency_lane(node.task, options.concurrency))
    if options.rate:
        lanes.append(rate_lane(node.task, *options.rate))
    if draft.settings.concurrency:
        lanes.append(namespace_lane(draft.settings.concurrency))
    return tuple(lanes)


def window_lane(parent: NodeRecord, queue: str, size: int) -> Lane:
    name = f"{WINDOW}{digest(parent.ref.name)}:{keys.escaped(queue)}"
    return Lane(name, size, Hold.ATTEMPT, f"room on queue {queue!r} for children of {parent.id}")


def concurrency_lane(task: str, limit: int) -> Lane:
    return Lane(f"task:{keys.escaped(task)}", limit, Hold.ATTEMPT, f"concurrency of {task}")


def rate_lane(task: str, limit: int, period: float) -> Lane:
    return Lane(f"rate:{keys.escaped(task)}", limit, Hold.PERIOD, f"rate of {task}", period)


def namespace_lane(limit: int) -> Lane:
    return Lane("all", limit, Hold.ATTEMPT, "tsumugi_concurrency")
