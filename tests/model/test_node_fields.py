"""Each group of a node's fields has one module that writes it."""

import ast
import re

import pytest

from celery_tsumugi.model import node_fields
from celery_tsumugi.model.records import NodeRecord
from tests.support.cluster import ROOT

SOURCE = ROOT / "celery_tsumugi"
GROUPS = [group for name, group in vars(node_fields).items() if name.endswith("Fields")]
# The names that the source gives to a node's record.
NODES = {"node", "child", "parent", "subject", "first", "current", "head", "better"}


def assigned(path):
    return {
        each.attr
        for each in ast.walk(ast.parse(path.read_text()))
        if isinstance(each, ast.Attribute)
        and isinstance(each.ctx, ast.Store)
        and ast.unparse(each.value).rpartition(".")[2] in NODES
    }


@pytest.fixture(scope="module")
def assignments():
    return {path: assigned(path) for path in SOURCE.rglob("*.py")}


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group.__name__)
def test_only_the_module_that_a_group_names_assigns_its_fields(assignments, group):
    writers = [path.stem for path, names in assignments.items() if names & group.fields.keys()]
    assert writers == re.findall(r"Written by `(\w+)`", group.__doc__)


def test_every_field_but_the_note_is_in_a_group():
    grouped = {name for group in GROUPS for name in group.fields}
    assert NodeRecord.fields.keys() - grouped == {"note"}
