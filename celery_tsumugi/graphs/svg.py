"""Draws a graph as SVG, for the admin and for `celery tsumugi graph`.

The look is set by attributes and never by inline styles. So a page's CSS can restyle the drawing by
class, and a Content Security Policy has nothing to block.
"""

from collections.abc import Iterable, Iterator, Mapping
from html import escape
from itertools import pairwise

from celery_tsumugi.api.status import NodeStatus
from celery_tsumugi.graphs.labels import COLOURS, Label, Nodes, labels
from celery_tsumugi.graphs.layout import Layout, Slot
from celery_tsumugi.model.shape import Kind

_MARGIN = 14
_PADDING = 11
_LINE = 16
_ARROW = 7
_MAX_CHARACTERS = 34
# A graph that is longer than this runs down the page, if it is then narrower.
_PAGE_WIDTH = 1150
_EDGE = "#8792a2"


def to_svg(
    nodes: Nodes,
    statuses: Iterable[NodeStatus] = (),
    links: Mapping[str, str] | None = None,
    *,
    title: str = "Flow",
) -> str:
    """``links`` maps a box's id to the URL that it leads to."""
    shown = labels(nodes, statuses)
    drawing = _Drawing(Layout(shown))
    width, height = (round(side + 2 * _MARGIN) for side in drawing.size)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" class="tsumugi-graph" width="{width}" '
        f'height="{height}" viewBox="{-_MARGIN} {-_MARGIN} {width} {height}" role="group" '
        f'aria-label="{escape(title)}" font-family="system-ui, Helvetica, Arial, sans-serif">',
        f'<rect class="paper" x="{-_MARGIN}" y="{-_MARGIN}" width="{width}" height="{height}" '
        'fill="#fff"/>',
        *drawing.edges(),
        *(drawing.box(label, (links or {}).get(label.id)) for label in shown),
        "</svg>",
    ]
    return "\n".join(parts) + "\n"


class _Drawing:
    """Works along the layers and across them; `_point` turns that into x and y."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        shown = [slot.node for slot in layout.slots.values() if slot.node]
        self.height = 12 + _LINE * max((len(label.lines) for label in shown), default=0)
        self.widths = [
            max((_width(slot.node) for slot in layer if slot.node), default=0)
            for layer in layout.layers
        ]
        widest = max(self.widths)
        # Many edges between two layers need room to fan out.
        gap = min(36 + 6 * layout.breadth, 160)
        length = sum(self.widths) + gap * (len(self.widths) - 1)
        self.down = length > max(_PAGE_WIDTH, layout.breadth * (widest + 20))
        if self.down:
            self.widths, gap = [widest] * len(self.widths), min(20 + 6 * layout.breadth, 70)
        self.spans: list[tuple[float, float]] = []
        start = 0.0
        for width in self.widths:
            end = start + (self.height if self.down else width)
            self.spans.append((start, end))
            start = end + gap
        extent = layout.place(widest + 20 if self.down else self.height + 14)
        self.size = self._point(start - gap, extent)

    def edges(self) -> Iterator[str]:
        """Edges share waypoints, so each hop between two layers is drawn once."""
        hops: dict[tuple[Slot, Slot], str] = {}
        with_data: set[tuple[Slot, Slot]] = set()
        for (source_id, _), route in self.layout.routes.items():
            label = route[-1].node
            dashes = ("2 3" if label.has_role else "5 4") if label and label.edge else ""
            for hop in pairwise(route):
                hops[hop] = hops.get(hop, dashes) and dashes
            with_data.update(pairwise(route) if label and source_id in label.reads else ())
        for (source, target), dashes in hops.items():
            start, (end, far) = self.spans[source.layer][1], self.spans[target.layer]
            end -= _ARROW if target.node else 0
            bend, a, b = (start + end) / 2, source.position, target.position
            path = f"M{self._at(start, a)}C{self._at(bend, a)} {self._at(bend, b)} "
            path += self._at(end, b) + ("" if target.node else f"L{self._at(far, b)}")
            dash = f' stroke-dasharray="{dashes}"' if dashes else ""
            kind, width = ("edge data", 3) if (source, target) in with_data else ("edge", 1.4)
            yield (
                f'<path class="{kind}" d="{path}" fill="none" stroke="{_EDGE}" '
                f'stroke-width="{width}"{dash}/>'
            )
        for slot in self.layout.slots.values():
            if slot.before:
                tip, at = self.spans[slot.layer][0], slot.position
                corners = (tip, at), (tip - _ARROW - 1, at - 4), (tip - _ARROW - 1, at + 4)
                points = " ".join(self._at(*corner) for corner in corners)
                yield f'<polygon class="arrow" points="{points}" fill="{_EDGE}"/>'

    def box(self, label: Label, link: str | None) -> str:
        slot = self.layout.slots[label.id]
        width, (line, fill) = self.widths[slot.layer], COLOURS[label.tone]
        across = width if self.down else self.height
        x, y = self._point(self.spans[slot.layer][0], slot.position - across / 2)
        rect = (
            f'width="{width}" height="{self.height}" rx="{16 if label.kind is Kind.EVENT else 6}" '
            f'fill="{fill}" stroke="{line}" stroke-width="1.5"'
        )
        if label.tone == "skipped":
            rect += ' stroke-dasharray="4 3"'
        parts = [f"<title>{escape(', '.join(label.lines))}</title>"]
        if label.is_stack:
            parts.append(f'<rect x="4" y="4" {rect}/>')
        parts.append(f"<rect {rect}/>")
        styles = (
            'class="id" font-size="13" font-weight="600" fill="#1f2937"',
            'class="what" font-size="11" fill="#555e6d"',
            f'class="state" font-size="11" font-weight="600" fill="{line}"',
        )
        texts = _shorten(label.id), _shorten(label.what), label.state
        for row, (text, style) in enumerate(zip(texts, styles, strict=True)):
            if text:
                place = f'x="{_PADDING}" y="{19 + row * _LINE}"'
                parts.append(f"<text {place} {style}>{escape(text)}</text>")
        group = (
            f'<g class="node tone-{label.tone}" data-node="{escape(label.id)}" '
            f'transform="translate({x:.1f} {y:.1f})">{"".join(parts)}</g>'
        )
        return f'<a href="{escape(link)}">{group}</a>' if link else group

    def _point(self, along: float, across: float) -> tuple[float, float]:
        return (across, along) if self.down else (along, across)

    def _at(self, along: float, across: float) -> str:
        return "{:.1f},{:.1f}".format(*self._point(along, across))


def _shorten(text: str) -> str:
    """From the middle, since ids that are alike tend to differ at their ends."""
    half = _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[: half - 1]}…{text[-half:]}"


def _width(label: Label) -> int:
    """The font is the viewer's, so this guesses for a wide one."""
    texts = (_shorten(label.id), 14.4), (_shorten(label.what), 11.0), (label.state, 12.0)
    widest = max(size * sum(map(_ems, text)) for text, size in texts)
    return max(112, round(widest) + 2 * _PADDING)


def _ems(character: str) -> float:
    if character in "fijlrt .,:·/-[]I":
        return 0.38
    if character in "mwMW" or not character.isascii():
        return 1.0
    return 0.72 if character.isupper() else 0.63
