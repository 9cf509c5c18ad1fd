"""Children that are stored in chunks, before they get records of their own.

A fan-out's items and a body's spawned children may be too many for one commit. So they are written
chunk by chunk, and count only once `parents.seal` says that they are all there. `parents` then
takes the chunks back one at a time.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from celery_tsumugi.codec.values import dumps, loads
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.jobs import Job
from celery_tsumugi.model.records import NodeRecord
from celery_tsumugi.model.shape import Kind
from celery_tsumugi.model.transaction import PAGE

# About the most bytes of payloads in one chunk, and that one commit releases.
MAX_BYTES = 2**21
_CHUNKS_DELETED_PER_COMMIT = 20


def chunks(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    chunk: list[Job] = []
    size = 0
    for job in jobs:
        chunk.append(job)
        size += job.size
        if len(chunk) == PAGE or size >= MAX_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def write_chunk(draft: Draft, node: NodeRecord, number: int, chunk: Sequence[Job]) -> None:
    draft.data.put(keys.chunk(node.run.id, node.id, number), dumps([job.data() for job in chunk]))


def stage(
    draft: Draft, node: NodeRecord, chunk: Sequence[Job], *, is_written: bool = False
) -> None:
    if not is_written:
        write_chunk(draft, node, node.chunks, chunk)
    _note_queues(draft, node, (job.queue for job in chunk))
    node.chunks, node.pages = node.chunks + 1, None
    node.largest_payload = max(node.largest_payload, *(job.size for job in chunk))


def stage_pages(draft: Draft, node: NodeRecord, parts: Mapping[str, Any]) -> None:
    """Takes pages of the run's plan as chunks. They stay there, since a resume may start over."""
    name, count = parts["pages"]
    _note_queues(draft, node, parts["queues"])
    node.chunks, node.pages = node.chunks + count, (node.chunks, name)
    node.largest_payload = max(node.largest_payload, parts["largest"])


def _note_queues(draft: Draft, node: NodeRecord, queues: Iterable[str]) -> None:
    # A chain sends one message at a time, so it needs no window.
    if node.kind is not Kind.CHAIN:
        cell = keys.child_queues(node.run.id, node.id)
        earlier = json.loads(draft.data.peek(cell) or "[]") if node.chunks else []
        draft.data.put(cell, dumps(sorted({*earlier, *queues})[:2]))


def take_chunk(draft: Draft, node: NodeRecord) -> list[Job]:
    if node.pages:
        first, name = node.pages
        text = draft.data.peek(keys.plan(node.run.plan_id, f"{name}:{node.built - first}"))
    else:
        text = draft.data.peek(cell := keys.chunk(node.run.id, node.id, node.built))
        draft.data.put(cell, None)
    node.built += 1
    return list(map(Job.parse, loads(text)))


def has_several_queues(draft: Draft, node: NodeRecord) -> bool:
    return len(json.loads(draft.data.peek(keys.child_queues(node.run.id, node.id)) or "[]")) > 1


def abandon(draft: Draft, node: NodeRecord) -> None:
    if node.chunks and not node.work_done:
        node.stale_chunks, node.chunks = node.chunks, 0
        delete_stale(draft, node)


def delete_stale(draft: Draft, node: NodeRecord) -> None:
    left = max(0, node.stale_chunks - _CHUNKS_DELETED_PER_COMMIT)
    for number in range(left, node.stale_chunks):
        draft.data.put(keys.chunk(node.run.id, node.id, number), None)
    node.stale_chunks = left
    draft.data.transaction.frees_space = True
    draft.timers.soon(node.ref)
