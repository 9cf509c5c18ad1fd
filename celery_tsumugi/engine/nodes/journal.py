"""What a body writes while it runs: its steps and its log.

The caller has checked the attempt's token in the same commit, so a stale body writes nothing.
"""

import json
from collections.abc import Iterator, Sequence

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.model import keys
from celery_tsumugi.model.records import NodeRecord, StepRecord
from celery_tsumugi.model.transaction import PAGE

MAX_STEPS = 50_000
MAX_LOG_LINES = 200
MAX_LOG_LINE = 2_000
MAX_PROGRESS = 16_384


def steps_page(draft: Draft, node: NodeRecord, first: int, known: int = 0) -> list[StepRecord]:
    """Gives steps from a number on, and none at the end. They may be large, so pages grow.

    ``known`` is the number at which the reader began.
    """
    numbers = range(first, first + min(PAGE, 4 * (first - known) + 1))
    cells = [keys.step(node.run.id, node.id, node.step_generation, number) for number in numbers]
    draft.data.need(cells)
    return [_parse(text) for text in map(draft.data.peek, cells) if text]


def steps(draft: Draft, node: NodeRecord) -> Iterator[StepRecord]:
    count = 0
    while page := steps_page(draft, node, count):
        yield from page
        count += len(page)


def step_at(draft: Draft, node: NodeRecord, number: int) -> StepRecord | None:
    cell = keys.step(node.run.id, node.id, node.step_generation, number)
    draft.data.assume(cell, None)
    return _parse(text) if (text := draft.data.read(cell)) else None


def has_clean_ups(draft: Draft, node: NodeRecord) -> bool:
    return any(step.kind == "clean-up" for step in steps(draft, node))


def _parse(text: str) -> StepRecord:
    head, _, value = text.partition("\n")
    name, kind, at = json.loads(head)
    return StepRecord(name, kind, at, value or None)


def add_step(draft: Draft, node: NodeRecord, number: int, step: StepRecord) -> None:
    """Only the token's holder writes this cell, so writing it twice does no harm."""
    text = f"{dumps([step.name, step.kind, step.at])}\n{step.value or ''}"
    draft.data.put(keys.step(node.run.id, node.id, node.step_generation, number), text)


def expect_clean_ups(draft: Draft, node: NodeRecord) -> None:
    node.has_undo = True


def note_event(name: str, draft: Draft, node: NodeRecord) -> None:
    """Notes that a step has stored the event's value."""
    node.events = (*dict.fromkeys((*node.events, name)),)
    if node.parent_id:
        readers = keys.event_readers(node.run.id, name)
        draft.data.insert(readers, node.id, 0)
        draft.data.insert(keys.owned(node.run.id), readers, 0)


def forget_events(draft: Draft, node: NodeRecord) -> Sequence[str]:
    """For a node that loses its steps. Gives the events that those had read."""
    names, node.events = node.events, ()
    for name in names if node.parent_id else ():
        draft.data.remove(keys.event_readers(node.run.id, name), node.id)
    return names


def log(draft: Draft, node: NodeRecord, message: str) -> None:
    counter = keys.log(node.run.id, node.id)
    draft.data.assume(counter, None)
    count = int((draft.data.read(counter) or "0").partition(" ")[0])
    line = keys.log(node.run.id, node.id, count % MAX_LOG_LINES)
    draft.data.put(line, dumps([draft.now, node.attempts, message]))
    draft.data.put(counter, f"{count + 1} {draft.nonce}")


def logs(draft: Draft, node: NodeRecord) -> list[tuple[float, int, str]]:
    count = int((draft.data.peek(keys.log(node.run.id, node.id)) or "0").partition(" ")[0])
    numbers = range(max(0, count - MAX_LOG_LINES), count)
    cells = [keys.log(node.run.id, node.id, number % MAX_LOG_LINES) for number in numbers]
    draft.data.need(cells)
    return [tuple(json.loads(text)) for text in map(draft.data.peek, cells) if text]
