"""The records of runs and nodes within one commit.

Each is read under a guard and parsed once. Rules change it in place, and `seal` writes it if it
differs in the end.
"""

from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from celery_tsumugi.engine.data import Data, Missing
from celery_tsumugi.model import keys
from celery_tsumugi.model.records import NodeRecord, RunRecord
from celery_tsumugi.model.shape import Shape
from celery_tsumugi.model.transaction import Cell, Transaction


@dataclass(slots=True)
class Records:
    _data: Data
    _shapes: MutableMapping[str, Shape]
    # Each record, with its text and its fields as they were read. Most need no packing.
    _loaded: dict[Cell, tuple[Any, str | None, dict[str, Any] | None]] = field(default_factory=dict)

    def run(self, run_id: str) -> RunRecord | None:
        cell = keys.run(run_id)
        if cell not in self._loaded:
            text = self._data.read(cell)
            run = self.parse_run(run_id, text) if text else None
            self._loaded[cell] = run, text, vars(run).copy() if run else None
        return self._loaded[cell][0]  # type: ignore[no-any-return]

    def parse_run(self, run_id: str, text: str) -> RunRecord:
        run = RunRecord.unpack(text)
        if (shape := self._shapes.get(run.version)) is None:
            shape = Shape.parse(self._data.peek(keys.shape(run.version)))
            self._shapes[run.version] = shape
        run.id, run.shape = run_id, shape
        return run

    def find(self, run: RunRecord, node_id: str) -> NodeRecord | None:
        cell = keys.node(run.id, node_id)
        if cell not in self._loaded:
            text = self._data.read(cell)
            node = _parse_node(run, node_id, text)
            self._loaded[cell] = node, text, vars(node).copy() if node else None
        return self._loaded[cell][0]  # type: ignore[no-any-return]

    def node(self, run: RunRecord, node_id: str) -> NodeRecord:
        if (node := self.find(run, node_id)) is None:
            raise LookupError(f"run {run.id!r} has lost its node {node_id!r}")
        return node

    def nodes(self, run: RunRecord, node_ids: Iterable[str]) -> list[NodeRecord]:
        node_ids = list(node_ids)
        self._data.need(keys.node(run.id, node_id) for node_id in node_ids)
        return [self.node(run, node_id) for node_id in node_ids]

    def peek(self, run: RunRecord, node_id: str) -> NodeRecord | None:
        """Reads a node with no guard. It must not be changed."""
        cell = keys.node(run.id, node_id)
        if cell in self._loaded:
            return self.find(run, node_id)
        return _parse_node(run, node_id, self._data.peek(cell))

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
            if record and vars(record) == fields:
                continue
            text = record.pack() if record else None
            if text != before and (before or text != "{}"):
                transaction.cells[cell] = text


def _parse_node(run: RunRecord, node_id: str, text: str | None) -> NodeRecord | None:
    if text is None and node_id not in run.shape.by_id:
        return None
    return (NodeRecord.unpack(text) if text else NodeRecord()).place(run, node_id)
