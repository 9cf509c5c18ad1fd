"""The graph in the languages of Mermaid and Graphviz, which lay it out themselves."""

import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote

from celery_tsumugi.api.status import NodeStatus
from celery_tsumugi.graphs.labels import COLOURS, Nodes, labels
from celery_tsumugi.model.shape import Kind

_BRACKETS = {
    Kind.TASK: ("(", ")"),
    **dict.fromkeys((Kind.FAN_OUT, Kind.CHAIN, Kind.GROUP), ("[[", "]]")),
    Kind.SUBFLOW: ("[", "]"),
    Kind.EVENT: ("([", "])"),
}


def to_mermaid(
    nodes: Nodes,
    statuses: Iterable[NodeStatus] = (),
    links: Mapping[str, str] | None = None,
) -> str:
    shown = labels(nodes, statuses)
    # Numbered, because an id such as "end" is a keyword there.
    names = {node.id: f"n{index}" for index, node in enumerate(shown)}
    lines = []
    for node in shown:
        name, (left, right) = names[node.id], _BRACKETS[node.kind]
        text = "<br>".join(map(_mermaid_text, node.lines))
        lines.append(f'{name}{left}"{text}"{right}:::{node.tone}')
        arrow = ("-.->" if node.edge else "-->") + f"|{node.edge}|" * node.has_role
        data = "-.->|data|" if node.edge else "==>"
        lines += [f"{names[s]} {data if s in node.reads else arrow} {name}" for s in node.after]
        if links and node.id in links:
            lines.append(f'click {name} href "{quote(links[node.id], safe="%/:?=&#")}"')
    for tone in sorted({label.tone for label in shown}):
        line, fill = COLOURS[tone]
        lines.append(f"classDef {tone} fill:{fill},stroke:{line},color:#1f2937")
    return "\n    ".join(["flowchart LR", *lines]) + "\n"


def to_dot(
    nodes: Nodes,
    statuses: Iterable[NodeStatus] = (),
    links: Mapping[str, str] | None = None,
) -> str:
    shown = labels(nodes, statuses)
    lines = ["rankdir=LR", 'node [shape=box, style="rounded,filled", fontname="Helvetica"]']
    for node in shown:
        line, fill = COLOURS[node.tone]
        attributes = {"label": "\n".join(node.lines), "color": line, "fillcolor": fill}
        if node.is_stack:
            attributes["peripheries"] = "2"
        if links and node.id in links:
            attributes["URL"] = links[node.id]
        listed = ", ".join(f"{key}={_dot_text(value)}" for key, value in attributes.items())
        name, style = _dot_text(node.id), " [style=dashed]" if node.edge else ""
        if node.has_role:
            style = f" [style=dotted, label={_dot_text(node.edge)}]"
        lines.append(f"{name} [{listed}]")
        for source in node.after:
            width = " [penwidth=2.5]" * (source in node.reads)
            lines.append(f"{_dot_text(source)} -> {name}{style}{width}")
    return "\n    ".join(["digraph {", *lines]) + "\n}\n"


def _mermaid_text(text: str) -> str:
    return re.sub(r'["#<>&`\n]', lambda found: f"#{ord(found[0])};", text)


def _dot_text(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
