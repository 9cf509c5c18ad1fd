"""Draws ``flow.shape.nodes``, or ``run.graph`` with the statuses from ``run.children()``."""

from celery_tsumugi.graphs.svg import to_svg
from celery_tsumugi.graphs.text import to_dot, to_mermaid

__all__ = ["to_dot", "to_mermaid", "to_svg"]
