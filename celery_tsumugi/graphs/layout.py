"""A layered layout: rank the nodes, order each layer to avoid crossings, then straighten.

Positions are in one dimension, across the layers, so a drawing may run in either direction.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from statistics import fmean, median

from celery_tsumugi.graphs.labels import Label

_SWEEPS = 4
_WAYPOINT = 16.0


@dataclass(eq=False)
class Slot:
    """A place in a layer: a node's, or a waypoint of edges that pass through."""

    layer: int
    node: Label | None = None
    position: float = 0.0
    before: list["Slot"] = field(default_factory=list)
    after: list["Slot"] = field(default_factory=list)


class Layout:
    def __init__(self, nodes: Sequence[Label]) -> None:
        """Dependencies must come first, as they do in a flow."""
        ranks = _ranks(nodes)
        self.slots = {node.id: Slot(ranks[node.id], node) for node in nodes}
        self.layers: list[list[Slot]] = [[] for _ in range(max(ranks.values(), default=0) + 1)]
        for slot in self.slots.values():
            self.layers[slot.layer].append(slot)
        self.breadth = max(map(len, self.layers))
        # By (source, target): the slots from one to the other.
        self.routes = self._route([(source, node.id) for node in nodes for source in node.after])
        self._order()

    def place(self, size: float) -> float:
        """Sets the slots' centres, giving each node ``size``. Returns the extent of the whole."""

        def room(slot: Slot) -> float:
            return size if slot.node else _WAYPOINT

        def settle(layer: list[Slot], targets: list[float]) -> None:
            gaps = ((room(a) + room(b)) / 2 for a, b in pairwise(layer))
            offsets = list(accumulate(gaps, initial=0.0))
            bases = _ascending([w - o for w, o in zip(targets, offsets, strict=False)])
            for slot, base, offset in zip(layer, bases, offsets, strict=False):
                slot.position = base + offset

        for layer in self.layers:
            settle(layer, [0.0] * len(layer))
        for _ in range(_SWEEPS):
            for layer in reversed(self.layers):
                settle(layer, [_middle(slot, slot.after) for slot in layer])
            for layer in self.layers:
                settle(layer, [_middle(slot, slot.before) for slot in layer])
        slots = [slot for layer in self.layers for slot in layer]
        start = min((slot.position - room(slot) / 2 for slot in slots), default=0)
        for slot in slots:
            slot.position -= start
        return max((slot.position + room(slot) / 2 for slot in slots), default=0)

    def _route(self, edges: list[tuple[str, str]]) -> dict[tuple[str, str], list[Slot]]:
        """Long edges share waypoints with those of their busier end, which keeps them few."""
        long = [(a, b) for a, b in edges if self.slots[b].layer - self.slots[a].layer > 1]
        leaving, arriving = Counter(a for a, _ in long), Counter(b for _, b in long)
        waypoints: dict[tuple[str, str, int], Slot] = {}
        routes = {}
        for source, target in edges:
            owner = ("from", source) if leaving[source] > arriving[target] else ("to", target)
            route = [self.slots[source]]
            for layer in range(route[0].layer + 1, self.slots[target].layer):
                if (key := (*owner, layer)) not in waypoints:
                    waypoints[key] = Slot(layer)
                    self.layers[layer].append(waypoints[key])
                route.append(waypoints[key])
            routes[source, target] = [*route, self.slots[target]]
        for a, b in dict.fromkeys(hop for route in routes.values() for hop in pairwise(route)):
            a.after.append(b)
            b.before.append(a)
        return routes

    def _order(self) -> None:
        for layer in self.layers:
            _number(layer)
        for _ in range(_SWEEPS):
            for layer in self.layers:
                layer.sort(key=lambda slot: fmean(s.position for s in slot.before or [slot]))
                _number(layer)
            for layer in reversed(self.layers):
                layer.sort(key=lambda slot: fmean(s.position for s in slot.after or [slot]))
                _number(layer)


def _ranks(nodes: Sequence[Label]) -> dict[str, int]:
    ranks: dict[str, int] = {}
    first_use: dict[str, int] = {}
    for node in nodes:
        rank = ranks[node.id] = max((ranks[source] + 1 for source in node.after), default=0)
        for source in node.after:
            first_use[source] = min(rank, first_use.get(source, rank))
    # A root stands next to its first user, not at the far end of a long edge.
    return ranks | {node.id: first_use.get(node.id, 1) - 1 for node in nodes if not node.after}


def _number(layer: list[Slot]) -> None:
    for index, slot in enumerate(layer):
        slot.position = index - len(layer) / 2


def _middle(slot: Slot, neighbours: list[Slot]) -> float:
    """A slot lines up with others of its kind, so that chains and long edges run straight."""
    alike = [other for other in neighbours if (other.node is None) == (slot.node is None)]
    return median(other.position for other in alike or neighbours or [slot])


def _ascending(values: list[float]) -> list[float]:
    """The nearest sequence that never falls, by pooling adjacent violators."""
    pools: list[tuple[float, int]] = []
    for value in values:
        total, count = value, 1
        while pools and pools[-1][0] / pools[-1][1] > total / count:
            earlier = pools.pop()
            total, count = total + earlier[0], count + earlier[1]
        pools.append((total, count))
    return [total / count for total, count in pools for _ in range(count)]
