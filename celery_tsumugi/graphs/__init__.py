"""Draws ``flow.shape.nodes``, or a run with its states and canvases from ``run.outline()``."""

from celery_tsumugi.graphs.svg import to_svg
from celery_tsumugi.graphs.text import to_dot, to_mermaid

__all__ = ["to_dot", "to_mermaid", "to_svg"]
