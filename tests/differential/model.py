"""What a canvas means, by Celery's documented rules: its value, and the calls of its tasks.

It reads the built signature, since `|` and `chain()` rewrite a canvas before anyone runs it.
Links and errbacks are left out: for those, Celery is the only judge.
"""

import json
from dataclasses import dataclass, field
from typing import NamedTuple

import celery


class Flow(NamedTuple):
    """What one step hands to the next."""

    args: tuple
    kwargs: dict
    # The labels of the tasks of which any may be the one that sends the next step.
    senders: frozenset = frozenset()
    # Likewise for the first tasks, of which that one hands down its own as the root.
    roots: frozenset = frozenset()
    failed: bool = False


@dataclass
class Expected:
    value: object = None
    failed: bool = False
    # Each is [label, args, kwargs].
    calls: list = field(default_factory=list)
    failures: set = field(default_factory=set)
    # The labels of the tasks that call `replace()`.
    became: set = field(default_factory=set)
    # By label: the value of each task that was replaced.
    replaced: dict = field(default_factory=dict)
    # The labels of those among them whose replacement is a chain or a chord that ends in a group.
    end_in_groups: set = field(default_factory=set)
    # By label, in the order of the canvas: what led to the task.
    inflows: dict = field(default_factory=dict)
    # By label: the task that added this one to its chord. An adder counts as its own.
    adders: dict = field(default_factory=dict)


def kind(sig):
    return "chunks" if sig["task"] == "celery.chunks" else sig.get("subtask_type") or "task"


def parts(sig):
    """The steps of a chain, the members of a group, or the header of a chord."""
    found = sig["kwargs"]["header" if kind(sig) == "chord" else "tasks"]
    return parts(found) if isinstance(found, dict) else list(found)


def body(sig):
    return sig["kwargs"]["body"]


def plan(sig):
    return sig["kwargs"].get("plan", {})


def is_empty(sig):
    return kind(sig) in ("chain", "group") and all(map(is_empty, parts(sig)))


def steps(chain):
    """Chains in it are spliced in, a group of one is its member, and what is empty drops out."""
    found = []
    for step in parts(chain):
        if kind(step) == "group" and len(parts(step)) == 1:
            step = parts(step)[0]
        if not is_empty(step):
            found += steps(step) if kind(step) == "chain" else [step]
    return found


def members(sig):
    """Groups in it are spliced in, and what is empty drops out."""
    found = []
    for member in parts(sig):
        if not is_empty(member):
            found += members(member) if kind(member) == "group" else [member]
    return found


def last(sig):
    """The task or group that gives the value."""
    if kind(sig) == "chord":
        return last(body(sig))
    return last(steps(sig)[-1]) if kind(sig) == "chain" and steps(sig) else sig


def is_chain_to_group(sig):
    return kind(sig) == "chain" and [kind(step) for step in steps(sig)[-1:]] == ["group"]


def becomes_group_body(sig):
    if (new := plan(sig).get("becomes")) is None:
        return False
    return (kind(new) == "chord" and kind(last(new)) == "group") or becomes_group_body(new)


def ends_in_empty_group(sig):
    return kind(sig) == "chain" and any(kind(p) == "group" and is_empty(p) for p in parts(sig)[-1:])


def serialized(value):
    return json.loads(json.dumps(value))


def expect(call, value_of):
    model = Model(value_of)
    canvas = call.canvas
    out = model.run(canvas, Flow(call.args, call.kwargs))
    expected = model.expected
    expected.failed = out.failed
    if not out.failed:
        # An empty chain gives nothing.
        expected.value = next(iter(out.args), None)
        top = steps(canvas) if kind(canvas) == "chain" else [canvas]
        # A top group whose only result is a GroupResult is that GroupResult.
        if len(top) == 1 and kind(top[0]) == "group":
            only = members(top[0])
            if len(only) == 1 and kind(last(only[0])) == "group":
                [expected.value] = expected.value
    return expected


class Model:
    def __init__(self, value_of):
        self.value_of = value_of
        self.expected = Expected()
        self.additions = []

    def run(self, sig, flow):
        if flow.failed:
            return flow
        return getattr(self, kind(sig))(sig, flow)

    def chain(self, sig, flow):
        # No rule says so, but Celery drops these, and a run means what Celery means.
        first = next(map(kind, steps(sig)), None)
        if first == "group":
            flow = flow._replace(args=())
        if first in ("group", "chord"):
            flow = flow._replace(kwargs={})
        for step in steps(sig):
            flow = self.run(step, flow)
        return flow

    def group(self, sig, flow):
        outer, outs = self.additions, []
        for member in members(sig):
            self.additions = []
            out = self.run(member, flow)
            if celery.VERSION < (5, 7) and ends_in_empty_group(member) and not out.failed:
                # There an empty group is a step like any other.
                out = out._replace(args=([],))
            outs.append(out)
            outs += self.additions
        self.additions = outer
        return self.join(outs, flow)

    def join(self, outs, flow):
        senders = frozenset().union(*(out.senders for out in outs)) if outs else flow.senders
        roots = flow.roots.union(*(out.roots for out in outs))
        if any(out.failed for out in outs):
            return Flow((), {}, senders, roots, failed=True)
        return Flow(([out.args[0] for out in outs],), {}, senders, roots)

    def chord(self, sig, flow):
        return self.run(body(sig), self.group(sig, flow))

    def task(self, sig, flow):
        own, todo = dict(sig["kwargs"]), plan(sig)
        if "it" in own:
            return self.items(list(own["it"]), flow)
        label = own["label"]
        args, kwargs = list(sig["args"]), {"extra": own["extra"]} if "extra" in own else {}
        if not sig.get("immutable"):
            args, kwargs = [*flow.args, *args], kwargs | flow.kwargs
        self.expected.calls += [serialized([label, args, kwargs])] * (todo.get("retries", 0) + 1)
        self.expected.inflows[label] = flow
        out = Flow((), {}, frozenset({label}), flow.roots or frozenset({label}))
        if "adds" in todo:
            self.additions.append(self.run(todo["adds"], out))
            added = last(todo["adds"])["kwargs"]["label"]
            self.expected.adders |= {label: label, added: label}
        if "fails" in todo:
            self.expected.failures.add(label)
            return out._replace(failed=True)
        if "becomes" in todo:
            self.expected.became.add(label)
            out = self.run(todo["becomes"], out)
            if ends_in_empty_group(todo["becomes"]) and not out.failed:
                # Celery gives that group a body, and so keeps it.
                out = out._replace(args=([],))
            if out.args:
                self.expected.replaced[label] = out.args[0]
                if is_chain_to_group(todo["becomes"]) or becomes_group_body(sig):
                    self.expected.end_in_groups.add(label)
            # The replacement ends under this task's id.
            # But after a body that is a group, Celery names a member as the next step's parent.
            others = out.senders if becomes_group_body(sig) else ()
            return out._replace(senders=frozenset({label, *others}))
        return out._replace(args=(serialized(self.value_of(label, args, todo.get("odd"))),))

    def items(self, items, flow):
        first = frozenset(label for _, label, _ in items[:1])
        out = Flow((), {}, first, flow.roots or first)
        for _, label, fails in items:
            self.expected.calls.append([label, [], {}])
            self.expected.inflows[label] = flow
            if fails:
                self.expected.failures.add(label)
                return out._replace(failed=True)
        return out._replace(args=([self.value_of(label, ()) for _, label, _ in items],))

    def chunks(self, sig, flow):
        items, size = list(sig["kwargs"]["it"]), sig["kwargs"]["n"]
        pieces = [items[start : start + size] for start in range(0, len(items), size)]
        return self.join([self.items(piece, flow) for piece in pieces], flow)
