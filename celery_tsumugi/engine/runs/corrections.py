"""Replaces the input of a finished run, for the resume that follows in the same commit.

A flow's nodes read the input when they are decided again. Two kinds have copies that are older: a
fan-out lists its items once more (`expansion`), and a subflow is corrected in turn (`subflows`).
"""

import json

from celery_tsumugi.codec.values import dumps
from celery_tsumugi.engine.draft import Draft
from celery_tsumugi.engine.nodes import assignments
from celery_tsumugi.engine.runs import tags
from celery_tsumugi.model import keys
from celery_tsumugi.model.jobs import Launch
from celery_tsumugi.model.records import RunRecord
from celery_tsumugi.model.shape import MAIN, Kind

# The first input and the latest ones.
MAX_EARLIER = 10


def correct(draft: Draft, run: RunRecord, launch: Launch) -> None:
    cell = keys.run(run.id, "input")
    draft.data.need((cell, keys.run(run.id, "inputs")))
    # A single task's input is its payload.
    earlier = draft.data.peek(cell) or draft.data.peek(keys.payload(run.id, MAIN))
    _keep(draft, run, earlier)
    draft.data.put(cell, launch.input)
    tags.write(draft, run, tags.read(draft, run)._replace(defined=launch.defined_tags or {}))
    if job := launch.job:
        # The options that `start()` was given go on to apply.
        main = draft.records.node(run, MAIN)
        options = {**(main.options or {}), **(job.options or {})}
        assignments.assign(draft, main, job._replace(queue=main.queue, options=options or None))
    for node in draft.records.nodes(run, run.shape.by_id):
        if node.kind is Kind.FAN_OUT and node.work_done:
            draft.data.put(keys.outdated(run.id, node.id), "1")


def earlier_epochs(draft: Draft, run: RunRecord) -> list[int]:
    """Those at whose end the input was replaced. Only a resume changes them."""
    return list(json.loads(draft.data.peek(keys.run(run.id, "inputs")) or "[]"))


def _keep(draft: Draft, run: RunRecord, text: str) -> None:
    epochs = [*earlier_epochs(draft, run), run.epoch]
    if len(epochs) > MAX_EARLIER:
        draft.data.put(keys.earlier_input(run.id, epochs.pop(1)), None)
    draft.data.put(keys.earlier_input(run.id, run.epoch), text)
    draft.data.put(keys.run(run.id, "inputs"), dumps(epochs))
