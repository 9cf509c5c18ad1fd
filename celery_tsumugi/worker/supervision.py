"""Acts, from the main process, on the nodes that pool processes are running.

The keeper calls it to free the nodes that wait behind a slow body, and to kill the bodies of a run
that was cancelled with ``terminate=True``. Celery's ``revoke`` finds carried nodes through it.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

from celery import Task

from celery_tsumugi import compat
from celery_tsumugi.engine.cluster import deaths
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import attempts
from celery_tsumugi.model.keys import Ref
from celery_tsumugi.model.outcomes import Stopped
from celery_tsumugi.scheduler.session import Rule
from celery_tsumugi.worker import turns
from celery_tsumugi.worker.requests import NodeRequest
from celery_tsumugi.worker.scratchpads import Hand

_GIVEN_UP = "it was given up, since its worker's pool cannot terminate a task"
# A process that has noted no node after this many seconds has no scratchpad, as a spawned one.
_SILENCE = 0.5


class Supervisor:
    def __init__(self, hostname: str, pool: Callable[[], Any], *, can_terminate: bool) -> None:
        self._hostname, self._pool, self._can_terminate = hostname, pool, can_terminate
        self._freed: WeakKeyDictionary[NodeRequest, object] = WeakKeyDictionary()

    def overdue(self) -> Iterator[Rule[None]]:
        """Yields rules that send the nodes which wait behind a slow body or a slow callback."""
        since = time.time() - 1.5 * turns.TURN
        for request in _running(self._hostname):
            if request.time_start > since:
                continue
            hand, seconds = request.hand()
            # Only a process whose body alone has outlasted a turn is sure to start no other.
            process = request.process if seconds > turns.TURN else None
            entries = hand.waiting(request.entries)
            if entries and self._freed.get(request) != (entries, process):
                self._freed[request] = entries, process
                yield partial(deaths.free_waiting, process=process, entries=entries)

    def terminate(self, node: Ref, token: str) -> Iterator[Rule[None]]:
        """Kills the body that runs under this token. Its request then reports the node's end."""
        if not self._can_terminate:
            yield partial(_give_up, node, token)
            return
        for request in _running(self._hostname):
            hand, _ = request.hand()
            if hand.token == token:
                request.terminate_if(partial(_is_running, token), self._pool(), None)
            elif not hand.node and request.time_start < time.time() - _SILENCE:
                yield partial(_give_up, node, token, process=request.process)


@dataclass(eq=False)
class Carried:
    """What Celery's control commands use of a request, for a node that has none."""

    carrier: NodeRequest
    id: str
    task: Task
    token: str

    # It is among the active requests as long as its carrier is.
    def __eq__(self, other: object) -> bool:
        return other is self.carrier

    def __hash__(self) -> int:
        return hash(self.carrier)

    def terminate(self, pool: Any, signal: Any = None) -> None:
        self.carrier.terminate_if(partial(_is_running, self.token), pool, signal)

    def info(self, safe: bool = False) -> dict[str, Any]:
        return self.carrier.info(safe)


def running_nodes() -> dict[str, Carried | NodeRequest]:
    """By task id. Celery's own index loses a retry when the message of an earlier attempt ends."""
    found: dict[str, Carried | NodeRequest] = {}
    newest_last = sorted(_running(), key=attrgetter("time_start"))
    hands = [(request, *request.hand()) for request in newest_last]
    between_bodies = [(request, hand) for request, hand, seconds in hands if not seconds]
    in_body = [(request, hand) for request, hand, seconds in hands if seconds]
    # That earlier message may also still be active. A running body wins, and else the newer one.
    for request, hand in between_bodies + in_body:
        if hand.is_carried:
            task = request.app.tasks[hand.task]
            found[hand.task_id] = Carried(request, hand.task_id, task, hand.token)
        else:
            found[request.id] = request
    return found


def _running(hostname: str | None = None) -> Iterator[NodeRequest]:
    for request in compat.active_requests():
        is_node = isinstance(request, NodeRequest) and request.entries
        if is_node and hostname in (None, request.hostname):
            yield request


def _is_running(token: str, hand: Hand, seconds: float) -> bool:
    return hand.token == token and seconds > 0


def _give_up(node: Ref, token: str, draft: Draft, process: deaths.Process | None = None) -> None:
    if process is None or deaths.held_by(draft, process, [node]):
        attempts.report(draft, node.owner, node.part, token, Stopped(_GIVEN_UP))
