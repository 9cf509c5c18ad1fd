from celery_tsumugi.model.states import NODE_TRANSITIONS, NodeState
from tests.support.cluster import ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text()


def test_the_page_shows_the_moves_of_the_table():
    for state, targets in NODE_TRANSITIONS.items():
        assert f"| {state} | {', '.join(t for t in NodeState if t in targets)} |\n" in PAGE


def test_the_page_names_every_package():
    for package in (ROOT / "celery_tsumugi").glob("*/__init__.py"):
        assert f"`{package.parent.name}`" in PAGE
