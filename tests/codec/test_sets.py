"""A stored set gives its members in one order, whatever the hash seed."""

import copy
import os
import pickle
import subprocess
import sys

import pytest

from celery_tsumugi.codec.values import decode, encode

WORDS = ["warp", "weft", "reed", "heddle", "loom", "shuttle", "bobbin", "silk"]
READER = """
import sys
from dataclasses import dataclass
from pydantic import BaseModel
from celery_tsumugi.codec.restoring import rebuild
from celery_tsumugi.codec.values import Stored, decode

class Order(BaseModel):
    tags: set[str]
    nested: list[frozenset[str]]

stored = decode(sys.argv[1])
tags, more = stored["tags"], set("abcdefg")
validated = rebuild(Stored(sys.argv[1]), Order, "it")
for each in tags, stored["nested"][0], validated.tags, validated.nested[0]:
    print(list(each), list(each | more), list(each ^ more), list(each - {"loom"}))
    print(list(each.copy()))
print(list(more | tags))
tags |= more
tags.update(set("hijklmn"))
tags.add("o")
print(tags, tags.pop(), list(tags & set("abcdefg")))
"""


def stored(value):
    return decode(encode(value, 10**6, "it"))


def test_processes_with_other_hash_seeds_agree():
    text = encode({"tags": set(WORDS), "nested": [frozenset(WORDS)]}, 10**6, "it")
    command = [sys.executable, "-c", READER, text]
    readers = [
        subprocess.Popen(command, env=os.environ | {"PYTHONHASHSEED": seed}, stdout=subprocess.PIPE)
        for seed in "12"
    ]
    first, second = (reader.communicate()[0] for reader in readers)
    assert first == second
    assert first.decode().startswith(str(list(set(WORDS))))


@pytest.mark.parametrize("kind", [set, frozenset])
def test_it_is_a_set_and_is_stored_again_as_it_was(kind):
    text = f'{{"$":["{kind.__name__}",{encode(WORDS, 999, "it")}]}}'
    value = decode(text)
    assert (isinstance(value, kind), value, list(value)) == (True, kind(WORDS), WORDS)
    assert encode(value, 999, "it") == text
    assert list(copy.deepcopy(value)) == list(pickle.loads(pickle.dumps(value))) == WORDS
    assert eval(repr(value)) == value


@pytest.mark.parametrize(
    ("method", "args"),
    [
        ("add", ["x"]),
        ("discard", ["x"]),
        ("remove", ["loom"]),
        ("clear", []),
        ("update", [["x"], {"y"}]),
        ("symmetric_difference_update", [{"x", "loom"}]),
        ("intersection_update", [["loom", "x"]]),
        ("__isub__", [{"loom"}]),
    ],
)
def test_it_changes_as_a_set_does(method, args):
    ours, plain = stored(set(WORDS)), set(WORDS)
    for each in ours, plain:
        getattr(each, method)(*args)
    assert (ours, sorted(ours)) == (plain, sorted(plain))
