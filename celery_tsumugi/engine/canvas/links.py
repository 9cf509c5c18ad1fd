"""Starts a task's links and errbacks.

They are its children, but *detached* ones: they neither delay nor fail it, and the run waits for
them instead. Since their parent may have finished, an abort finds them in a set of the run's.
"""

from celery_tsumugi.engine.children import parents
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.runs import lifecycle
from celery_tsumugi.model import keys
from celery_tsumugi.model.jobs import Job
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.transaction import PAGE, Range


def start(draft: Draft, node: NodeRecord, job: Job) -> None:
    run = node.run
    if node.abort or not lifecycle.has_room(draft, run, 1):
        return
    # A task that fails again after a resume fires its errbacks again.
    job = job._replace(key=f"{job.key}.{node.children}")
    child = parents.create_child(draft, node, job, detached=True)
    draft.counters.add(keys.run(run.id, "total"), 1)
    draft.counters.add(keys.run(run.id, "open"), 1)
    draft.data.insert(keys.links(run.id), child.id, 0)
    draft.data.insert(keys.owned(run.id), keys.links(run.id), 0)
    draft.timers.wake(child.ref)


def reconcile(draft: Draft, ref: Ref) -> None:
    """Wakes a page of an aborted run's links, which then stop themselves."""
    links = keys.links(ref.owner)
    page = draft.data.peek(Range(links, PAGE))
    draft.timers.set(ref)
    if len(page) == PAGE:
        draft.timers.soon(ref)
    for node_id, _ in page:
        draft.data.remove(links, node_id)
        draft.timers.wake(Ref("node", ref.owner, node_id))
