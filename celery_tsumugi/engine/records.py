"""The records of runs and nodes within one commit.

Each is read under a guard and parsed once. Rules change it in place, and `seal` writes it if it
differs in the end.
"""

from collections.abc import Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any

from celery_tsumugi.engine.data import Data, Missing, each
from celery_tsumugi.model import keys
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import Shape
from celery_tsumugi.model.transaction import Cell, Transaction


class Records:
    __slots__ = ("_data", "_loaded", "_shapes")

    def __init__(self, data: Data, shapes: MutableMapping[str, Shape]) -> None:
        self._data, self._shapes = data, shapes
        # Each record, with its text and its fields as they were read. Most need no packing.
        self._loaded: dict[Cell, tuple[Any, str | None, Mapping[str, Any] | None]] = {}

    def run(self, run_id: str) -> RunRecord | None:
        cell = keys.run(run_id)
        if (loaded := self._loaded.get(cell)) is None:
            if text := self._data.read(cell):
                loaded = self.parse_run(run_id, text), text, RunRecord.parse(text)
            loaded = self._loaded[cell] = loaded or (None, text, None)
        return loaded[0]

    def parse_run(self, run_id: str, text: str) -> RunRecord:
        run = RunRecord.unpack(text)
        if (shape := self._shapes.get(run.version)) is None:
            shape = Shape.parse(self._data.peek(keys.shape(run.version)))
            self._shapes[run.version] = shape
        run.id, run.shape = run_id, shape
        return run

    def find(self, run: RunRecord, node_id: str) -> NodeRecord | None:
        cell = keys.node(run.id, node_id)
        if (loaded := self._loaded.get(cell)) is None:
            loaded = self._loaded[cell] = _parse_node(run, node_id, self._data.read(cell))
        return loaded[0]

    def node(self, run: RunRecord, node_id: str) -> NodeRecord:
        if (node := self.find(run, node_id)) is None:
            raise LookupError(f"run {run.id!r} has lost its node {node_id!r}")
        return node

    def nodes(self, run: RunRecord, node_ids: Iterable[str]) -> list[NodeRecord]:
        return each(node_ids, partial(self.node, run))

    def peek(self, run: RunRecord, node_id: str) -> NodeRecord | None:
        """Reads a node with no guard. It must not be changed."""
        cell = keys.node(run.id, node_id)
        if cell in self._loaded:
            return self.find(run, node_id)
        return _parse_node(run, node_id, self._data.peek(cell))[0]

    def loaded(self, run: RunRecord, node_id: str) -> NodeRecord | None:
        """Gives a node only if this commit has read it already."""
        return self.find(run, node_id) if keys.node(run.id, node_id) in self._loaded else None

    def locate(self, run_id: str, node_id: str) -> NodeRecord | None:
        """Finds a node by its ids. Gives None if it or its run is gone."""
        try:
            run = self.run(run_id)
        except Missing as missing:
            missing.questions.append(keys.node(run_id, node_id))
            raise
        return self.find(run, node_id) if run and not (run.deleting or run.is_restarting) else None

    def create_run(self, run: RunRecord) -> None:
        """The caller must have read that there is none."""
        self._loaded[keys.run(run.id)] = run, None, None
        self._data.new |= {keys.run(run.id).key, keys.nodes(run.id)}

    def create_node(self, node: NodeRecord) -> None:
        """The guard on the parent's record shows that there is none."""
        cell = keys.node(node.run.id, node.id)
        self._loaded[cell] = node, None, None
        self._data.new.add(cell)

    def delete_node(self, node: NodeRecord) -> None:
        cell = keys.node(node.run.id, node.id)
        self._loaded[cell] = None, self._loaded[cell][1], None

    def text_of(self, cell: Cell) -> str:
        """Gives a loaded record as it stands after `seal`."""
        return self._data.transaction.cells.get(cell) or self._loaded[cell][1] or ""

    def seal(self, transaction: Transaction) -> None:
        for cell, (record, before, fields) in self._loaded.items():
            if type(record) is RunRecord and (record.abort or record.deleting):
                transaction.frees_space = True
            if record and record.__dict__ == fields:
                continue
            text = record.pack() if record else None
            if text != before and (before or text != "{}"):
                transaction.cells[cell] = text


def _parse_node(
    run: RunRecord, node_id: str, text: str | None
) -> tuple[NodeRecord | None, str | None, Mapping[str, Any] | None]:
    if text is None and node_id not in run.shape.by_id:
        return None, None, None
    fields = NodeRecord.parse(text) if text else {}
    return NodeRecord(**fields).place(run, node_id), text, fields
