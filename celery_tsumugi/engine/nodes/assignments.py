"""What a node is to do: its payload, its queue, and the options in force for it."""

from collections.abc import Mapping
from typing import Any

from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.limits import groups
from celery_tsumugi.engine.nodes import transitions
from celery_tsumugi.model import keys
from celery_tsumugi.model.jobs import Job
from celery_tsumugi.model.node_fields import Lane
from celery_tsumugi.model.options import Options
from celery_tsumugi.model.outcomes import Retried
from celery_tsumugi.model.packing import unknown
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import CONTAINERS, Kind

_DEFAULTS = Options()


def assign(draft: Draft, node: NodeRecord, job: Job) -> None:
    draft.data.put(keys.payload(node.run.id, node.id), job.text)
    node.role = job.role
    node.queue, node.options, node.group_lane = job.queue, job.options, job.group_lane
    transitions.stamp(draft, node)


def reassign(draft: Draft, node: NodeRecord, retry: Retried) -> None:
    node.queue = retry.queue or node.queue
    if retry.payload:
        draft.data.put(keys.payload(node.run.id, node.id), retry.payload)
        if node.role and retry.has_all_arguments:
            node.role = node.role._replace(takes_previous=False)
    if retry.celery_options:
        options = node.options or {}
        merged = {**options.get("celery_options", {}), **retry.celery_options}
        node.options = {**options, "celery_options": merged}


def place_below(parent: NodeRecord, child: NodeRecord, *, detached: bool) -> None:
    if parent.kind is Kind.CHAIN and child.index:
        child.source = parent.child_id(child.index - 1)
    elif parent.kind in CONTAINERS:
        child.source = parent.source
    child.is_detached, child.is_aside = detached, detached or parent.is_aside
    child.is_embedded = parent.is_embedded or not (
        parent.role or (parent.is_main and parent.run.plan) or child.is_aside
    )


def note_replaced(node: NodeRecord, *, has_next: bool) -> None:
    node.is_replaced = True
    if node.role and has_next:
        node.role = node.role._replace(has_next=True)


def borrow_group_lane(draft: Draft, node: NodeRecord, wanted: Lane) -> None:
    node.group_lane = groups.lent_lane(draft, node, wanted) or wanted


def learn_policy(draft: Draft, node: NodeRecord) -> None:
    """Called at the claim, since only that worker is sure to know the node's performer."""
    node.policy = draft.definitions.policy(node.task)


def note_late_options(draft: Draft, node: NodeRecord) -> None:
    node.lacks_options = bool(draft.definitions.late_options(node))


def add_options(node: NodeRecord, computed: Mapping[str, Any]) -> None:
    node.options = {**(node.options or {}), **computed}
    node.lacks_options = False


def options_of(draft: Draft, node: NodeRecord) -> Options:
    merged = dict(draft.definitions.policy(node.task) if node.policy is None else node.policy)
    if node.run.priority is not None:
        merged["priority"] = node.run.priority
    if source := node.declared or node.fan_out:
        merged.update(source.options)
    if node.options:
        merged.update(node.options)
    try:
        return Options(**merged) if merged else _DEFAULTS
    except TypeError:
        raise unknown("a node option") from None
