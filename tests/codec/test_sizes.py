"""Values that would fill the memory are refused at the limit."""

import resource
import subprocess
import sys
from collections import deque
from dataclasses import dataclass, field
from itertools import count, repeat
from typing import Any

import pytest
from pydantic import BaseModel, ConfigDict, SecretStr, field_serializer

from celery_tsumugi import Args, FlowBuilder, InvalidInputError, ValueTooLargeError
from celery_tsumugi.codec.sizes import check_size
from celery_tsumugi.codec.values import decode, encode
from celery_tsumugi.store.memory import MemoryStore
from tests.codec.test_values import ACCOUNT, PIXEL
from tests.support.cluster import ROOT
from tests.support.rig import Clock, ClockedStore, Rig
from tests.support.values import SAMPLES

MEGABYTE = "x" * 1_000_000


class Holder(BaseModel):
    value: Any = []
    keys: list[list[SecretStr]] = []


class Dumped(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    kind: type
    value: Any

    @field_serializer("kind")
    def name(self, kind):
        return kind.__name__


@dataclass
class Branch:
    children: list = field(default_factory=list)
    parent: object = field(init=False, default=None)


def doubled(wrap):
    value = 0
    for _ in range(40):
        value = wrap(value)
    return value


def changed_in_place():
    holder = Holder()
    holder.value.append(doubled(lambda v: [v, v]))
    return holder


HUGE = {
    "text": lambda: [MEGABYTE] * 1000,
    "keys": lambda: [{MEGABYTE: 1}] * 1000,
    "lists": lambda: doubled(lambda v: [v, v]),
    "dicts": lambda: doubled(lambda v: {1: v, 2: v}),
    "chains": lambda: [[[[[[[[[0]]]]]]]]] * 10**6,
    "bytes": lambda: bytes(200_000_000),
    "integer": lambda: 1 << 1_200_000_000,
    "secrets": lambda: [SecretStr(MEGABYTE)] * 1000,
    "plain secrets": lambda: Holder.model_construct(keys=[["k"] * 10**4] * 10**4),
    "models": lambda: doubled(lambda v: Holder(value=(v, v))),
    "default": changed_in_place,
    "deque": lambda: Holder(value=deque([MEGABYTE] * 1000)),
    "serializer": lambda: Dumped(kind=int, value=[MEGABYTE] * 1000),
}
HUGE_WHEN_VALIDATED = [
    (list[bytes], lambda: [MEGABYTE] * 1000),
    (list[int], lambda: [MEGABYTE] * 1000),
    (list[list[list[int]]], lambda: [[[0] * 1000] * 1000] * 1000),
    (list[int], lambda: range(10**12)),
    (list[str], lambda: repeat(MEGABYTE)),
    (list[int], count),
]


def refuse_everything():
    resource.setrlimit(resource.RLIMIT_AS, (512 * 2**20, 512 * 2**20))
    rig = Rig(ClockedStore(MemoryStore(), Clock()), max_value_size=2**20)

    def flow_of(hint):
        def flow(f: FlowBuilder[hint]):
            f.wait_for_event("go")

        return rig.flow(name=f"flow{len(rig.tsumugi.flows)}")(flow)

    def refuses(call, *args, error=ValueTooLargeError, **options):
        try:
            call(*args, **options)
        except error:
            return
        raise AssertionError("it was accepted")

    @rig.task
    def produce(name):
        return HUGE[name]()

    untyped, typed = flow_of(Any), flow_of(Holder)
    waiting = untyped.start()
    for name, make in HUGE.items():
        print(name, flush=True)
        refuses(untyped.start, make())
        refuses(typed.start, {"value": make()})
        refuses(rig.tsumugi.start, rig.echo, Args(make()))
        refuses(rig.tsumugi.start, rig.echo, make(), error=InvalidInputError)
        refuses(untyped.start, headers={"a": make()}, error=InvalidInputError)
        refuses(waiting.send, "go", make())
        run = rig.start(produce, name)
        rig.drain()
        assert run.status().error.startswith("ValueTooLargeError")
    for hint, make in HUGE_WHEN_VALIDATED:
        print(hint, flush=True)
        refuses(flow_of(hint).start, make())
    refuses(flow_of(list[int]).start, ["x"] * 250_000, error=InvalidInputError)


def test_under_a_cap_on_memory():
    program = f"from {__name__} import *; refuse_everything()"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]


@pytest.mark.parametrize("value", [*SAMPLES, ACCOUNT, PIXEL, 2**65, 2**2000, [], {}], ids=type)
def test_a_value_of_exactly_the_limit_is_stored(value, monkeypatch):
    monkeypatch.setattr("celery_tsumugi.codec.values._MARGIN", 0)
    for whole in [value], [[value, {"key": value}]] * 3000:
        size = len(encode(whole, 10**8, "it").encode())
        assert check_size(whole, size, "it") is whole
        assert encode(whole, size, "it")
        with pytest.raises(ValueTooLargeError):
            encode(whole, size - 1, "it")


def test_a_pointer_back_to_the_parent_is_left_out():
    root = Branch([Branch(), Branch()])
    for child in root.children:
        child.parent = root
    assert decode(encode(root, 1000, "it")) == {"children": [{"children": []}] * 2, "parent": None}
