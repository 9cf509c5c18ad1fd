import re
from graphlib import TopologicalSorter

import grimp

from celery_tsumugi.model.states import NODE_TRANSITIONS, NodeState
from tests.support.cluster import ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text()


def test_the_page_shows_the_transitions_of_the_table():
    for state, targets in NODE_TRANSITIONS.items():
        assert f"| {state} | {', '.join(t for t in NodeState if t in targets)} |\n" in PAGE


def test_the_page_names_every_package():
    for package in (ROOT / "celery_tsumugi").glob("*/__init__.py"):
        assert f"`{package.parent.name}`" in PAGE


def test_every_file_and_function_that_the_page_names_exists():
    named = re.findall(r"`([\w/]+\.py)`(?: \(`([\w.]+)`\))?", PAGE)
    assert len(named) > 40
    for name, function in named:
        path = ROOT / name if name.startswith("tests/") else ROOT / "celery_tsumugi" / name
        assert path.exists(), name
        if function:
            assert re.search(rf"(def|class) {function.rpartition('.')[2]}\b", path.read_text()), (
                name
            )


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph("celery_tsumugi", "django_tsumugi", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(graph.modules)
