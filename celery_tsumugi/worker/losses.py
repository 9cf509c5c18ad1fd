"""Works out, in the main process, which node a pool process was running when it ended.

Celery would blame the message's own node, which may have ended long before. For a carried node
it gets a request that stands in for the message which that node never had. Celery's handling of
it then calls the right hooks, and sends the right signals and events.
"""

from typing import Any, NamedTuple

from celery.utils.imports import symbol_by_name

from celery_tsumugi import compat
from celery_tsumugi.broker import context_headers
from celery_tsumugi.broker.backend_states import request_fields
from celery_tsumugi.broker.message_format import Arguments
from celery_tsumugi.engine.canvas import values
from celery_tsumugi.engine.cluster import deaths, messages
from celery_tsumugi.engine.cluster.deaths import Death
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.messages import Entry
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.states import NodeState
from celery_tsumugi.runtime import Runtime
from celery_tsumugi.scheduler.retries import no_retries
from celery_tsumugi.scheduler.session import Session
from celery_tsumugi.worker.scratchpads import Hand, Note

# The hooks in this process get no more of a chord's list.
_ITEMS = 1000


class LastWork(NamedTuple):
    # The node whose body the process was running, if there was one.
    running: NodeRecord | None
    is_own: bool
    # Those of that node, or else of the message's own.
    arguments: Arguments
    own_ended_well: bool


def last_work(
    runtime: Runtime, death: Death, hand: Hand, note: Note | None, *, is_in_body: bool
) -> LastWork:
    in_body = Ref.parse(hand.node) if is_in_body else None
    # A body that has returned may have its result on the scratchpad, and not yet in the store.
    saved = note.ref if note and note.token else None

    def read(draft: Draft) -> tuple[NodeRecord | None, NodeRecord | None, Arguments]:
        own = draft.records.locate(death.entries[0].run_id, death.entries[0].node_id)
        running = deaths.running_node(draft, death)
        running = running if running and running.ref != saved else None
        if in_body:
            # Its run may have given it up already, or its greenlet has reported a time limit.
            running = draft.records.locate(in_body.owner, in_body.part)
        return own, running, _arguments(runtime, draft, running or own)

    own, running, arguments = Session(runtime.scheduler, no_retries).commit(read)
    is_over = own and (own.ref == saved or own.work_done or own.state is NodeState.WAITING)
    return LastWork(running, running is own and not hand.is_carried, arguments, bool(is_over))


def arguments_of(runtime: Runtime, entry: Entry) -> Arguments:
    """For the hooks of a message that has been revoked or rejected."""
    return Session(runtime.scheduler, no_retries).commit(
        lambda draft: _arguments(runtime, draft, draft.records.locate(entry.run_id, entry.node_id))
    )


def _arguments(runtime: Runtime, draft: Draft, node: NodeRecord | None) -> Arguments:
    payload = node and values.whole_payload(draft, node, _ITEMS)
    return runtime.registry.arguments(node.task, payload) if node and payload else ([], {})


def stand_in(runtime: Runtime, carrier: Any, node: NodeRecord, arguments: tuple[Any, Any]) -> Any:
    """Makes the request of a carried node. ``carrier`` is that of the message."""
    task = carrier.app.tasks[node.task]
    ordinary, context = context_headers.split(node.run.headers)
    fields = {
        **ordinary,
        **context,
        **request_fields(messages.celery_options(runtime.definitions, node)),
        "id": node.task_id,
        "retries": node.retries,
        "ignore_result": True,
        "delivery_info": {"exchange": "", "routing_key": node.queue},
        "properties": {},
    }
    worker = {"hostname": carrier.hostname, "eventer": carrier.eventer}
    return compat.request_without_message(
        symbol_by_name(task.Request), task, fields, arguments, **worker
    )
