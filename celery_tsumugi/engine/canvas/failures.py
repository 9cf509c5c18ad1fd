"""Keeps track of whose exception a node of a canvas shows in Celery's result backend.

When a task fails, Celery stores its exception for the later steps too, and a `ChordError` for a
chord's body. We store the exception once, and give each such node a `Blame` that points to it.
"""

import json

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.canvas import Cause
from celery_tsumugi.model.failure import Failure
from celery_tsumugi.model.node_fields import Blame, Fault
from celery_tsumugi.model.records import NodeRecord


def blame_itself(
    draft: Draft, node: NodeRecord, fault: Fault, exception: str | None = None
) -> None:
    cause = Cause(node.error or Failure(""), exception)
    draft.data.put(keys.cause(node.run.id, node.id), dumps(cause))
    node.blame = Blame(node.id, fault, node.task_id)


def pass_on(witness: NodeRecord, node: NodeRecord) -> None:
    """For a chain or a group, which shows what one of its parts does."""
    node.blame = witness.blame


def pass_forward(draft: Draft, source: NodeRecord, node: NodeRecord) -> None:
    """For a task that is not reached."""
    if blame := source.blame:
        is_chords = source.has_failed_members and not _is_in_group_body(draft, source, node)
        # Each `ChordError` quotes the one before, which doubles its escapes. So only the innermost
        # and the outermost are kept.
        members = (*blame.members[:1], blame.task_id) if is_chords else blame.members
        node.blame = blame._replace(task_id=node.task_id, members=members)


def _is_in_group_body(draft: Draft, header: NodeRecord, node: NodeRecord) -> bool:
    """Celery gives the members of such a body no `ChordError`. A further header is no such body."""
    if header.parent_id == node.parent_id:
        return False
    body = draft.records.peek(node.run, header.next_id)
    return not (body and body.role and body.role.has_next)


def cause_of(draft: Draft, run_id: str, blame: Blame) -> Cause:
    text = draft.data.peek(keys.cause(run_id, blame.node))
    # A resume may have discarded the node.
    return Cause.parse(json.loads(text)) if text else Cause(Failure("an earlier task failed"), None)
