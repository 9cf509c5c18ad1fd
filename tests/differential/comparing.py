"""Judges a canvas: the run must do what Celery did, or, where Celery errs, what the model says."""

import json
import re
from dataclasses import dataclass, field, replace

from tests.differential import faults, old_faults  # noqa: F401
from tests.differential.forms import group_bodies, within
from tests.differential.model import is_empty, kind
from tests.differential.observing import text
from tests.differential.symptoms import OPEN, departures, is_due_failure, labels, states, unordered
from tests.differential.trials import DurableTrial, PlainTrial


@dataclass
class Verdict:
    source: str
    differences: list = field(default_factory=list)
    # The faults of Celery's for which the model was the judge. With none, all was compared.
    faults: list = field(default_factory=list)
    # How Celery departed from the model.
    symptoms: dict = field(default_factory=dict)

    def __str__(self):
        return "\n    ".join([self.source, *self.differences])


def compare(c, sources, other=DurableTrial):
    """Gives a verdict for each source."""
    firsts = PlainTrial.execute(c, sources)
    references = [None if first.unbuildable else first.observe() for first in firsts]
    seconds = other.execute(c, sources)
    verdicts = list(map(judge, firsts, references, seconds))
    c.stop_listening()
    return verdicts


def judge(first, reference, second):
    if first.unbuildable:
        return Verdict(first.source, faults=[faults.UNBUILDABLE.name])
    seen, expected = second.observe(), first.expected
    symptoms = departures(reference, expected)
    if not second.is_durable:
        # A fault that is a race may show in either execution.
        symptoms = symptoms or departures(seen, second.expected)
    known = faults.recognise(first.copy, expected, symptoms)
    if faults.has_replacing_chord(first.copy):
        reference = without_leaked_groups(reference, seen)
    if not symptoms:
        found, known = despite_hidden_faults(first.copy, reference, seen, expected)
    elif not known:
        found = [f"by no known fault, on plain Celery {line}" for line in symptoms.values()]
    else:
        found = despite(known, symptoms, reference, seen, second)
    names = [fault.name for fault in known]
    return Verdict(first.source, found + second.problems(seen), names, symptoms)


def despite(known, symptoms, reference, seen, second):
    """What is wrong with the second execution, given that Celery erred in the first.

    Faults that show only now are added to ``known``.
    """
    expected = second.expected
    # Celery may have sent a part of the canvas before it raises. A run sends nothing.
    if known == [faults.REFUSED] and is_refused_alike(reference, seen, second) and not seen.calls:
        return []
    if all(f.may_be_kept for f in known) and not any(differences(reference, seen, expected)):
        return []
    # Celery's faults do not show each time, so nothing is asked of it a second time.
    if not second.is_durable:
        return []
    found = [f"unlike the model, {line}" for line in departures(seen, expected).values()]
    if expected.failed and symptoms.keys() == {"hangs"} and not any(f.says for f in known):
        # Celery only stopped short, so all that it did do is still the measure.
        reference = replace(reference, outcome=seen.outcome)
        more, hidden = despite_hidden_faults(second.copy, reference, seen, expected)
        found += more
        known += [fault for fault in hidden if fault not in known]
    return found


def is_refused_alike(reference, seen, second):
    """A run gets past the empty chain that an older Celery trips over, to its next refusal."""
    has_empty = any(kind(sig) == "chain" and is_empty(sig) for sig in within(second.copy.canvas))
    has_tripped = has_empty and reference.outcome[1] == "IndexError"
    return seen.outcome == reference.outcome or (has_tripped and seen.outcome[0] == "refused")


def despite_hidden_faults(call, reference, seen, expected):
    """Gives the differences, and the faults that explain others though the model sees no symptom.

    Each of them excuses only the one thing that it does.
    """
    found, known = list(differences(reference, seen, expected)), []

    def having(symptom):
        return faults.recognise(call, expected, {symptom: ""})

    if found and (ousting := having("no-link")) and has_more_links(seen, reference):
        # The ousted link changes its task's children, and the group of its other links.
        return [f"unlike the model, {s}" for s in departures(seen, expected).values()], ousting
    if found and (adopting := having("parent")):
        known += adopting
        reference = with_parents_of(seen, reference)
        found = list(differences(reference, seen, expected))
    if not (found and expected.failed):
        return found, known

    # get() need not hang for this: it may find the failure through `.parent`.
    hidden = having("no-errback") + (having("hangs") if states(reference) & set(OPEN) else [])
    if losing := [fault for fault in hidden if fault.loses_errbacks]:
        reference, seen = map(without_errbacks_groups, (reference, seen))
    if stray := having("stray-id"):
        known += stray
        reference = with_true_ids(reference, seen)
    if joins := having("join-error"):
        known += joins
        reference = with_causes(reference, seen)
    if reference.tree != seen.tree and (reversing := having("unreached-order")):
        known += reversing
        reference = with_order_of(seen, reference)
    if naming := having("first-failure"):
        known += naming
        reference = with_first_failure_of(seen, reference, expected)
    if moving := having("members-errbacks"):
        losing += moving
        reference = without_members_errbacks(reference, seen, expected, group_bodies(call.canvas))
    if losing:
        known += [fault for fault in losing if fault not in known]
        seen = without_more_errbacks(seen, reference)
    return list(differences(reference, seen, expected)), known


def has_more_links(seen, reference):
    more, fewer = ({c["label"] for c in s.calls if c["label"][0] == "l"} for s in (seen, reference))
    return more > fewer


def without_errbacks_groups(seen):
    """Errbacks that are sent together are a group, whose name one more errback may change."""
    calls = [
        call | {"group": "errbacks"} if call["label"][0] == "e" and call.get("group") else call
        for call in seen.calls
    ]
    return replace(seen, calls=calls)


def with_true_ids(reference, seen):
    """Where an errback was given an id that no task has, takes the task's that the run gave."""

    def subject(call):
        return call.get("parent") or next(iter(call["args"]), None)

    def mended(call):
        if call["label"][0] == "e" and (stray := subject(call)) and stray not in reference.stored:
            for other in calls_of(call["label"], seen):
                name = subject(other)
                if name in seen.stored and text(call).replace(stray, name) == text(other):
                    return other
        return call

    return replace(reference, calls=list(map(mended, reference.calls)))


def with_causes(reference, seen):
    """Where the run shows the very exception that Celery's `ChordError` names, takes that."""

    def unwrapped(value):
        return json.loads(re.sub(r'"ChordError", "(\w+) ', r'"\1", "', text(value)))

    stored = {
        name: seen.stored[name] if unwrapped(entries) == seen.stored.get(name) else entries
        for name, entries in reference.stored.items()
    }
    calls = [unwrapped(call) if unwrapped(call) in seen.calls else call for call in reference.calls]
    outcome = seen.outcome if unwrapped(reference.outcome) == seen.outcome else reference.outcome
    return replace(reference, outcome=outcome, stored=stored, calls=calls)


def with_parents_of(seen, reference):
    """Where Celery gives a body a member as its parent, and the run the step before the header."""
    parents = {call["label"]: call.get("parent") for call in seen.calls}
    calls = [
        call | {"parent": parents.get(call["label"])}
        if str(call.get("parent")).startswith("one of")
        and parents.get(call["label"]) in seen.stored
        else call
        for call in reference.calls
    ]
    return replace(reference, calls=calls)


def without_members_errbacks(reference, seen, expected, body):
    """The errbacks that a run calls for a replaced task, Celery calls for its body's members."""
    moved = {
        call["label"]
        for call in seen.calls
        if call["label"][0] == "e"
        and any(labels(str(name)) & expected.became for name in (call.get("parent"), *call["args"]))
    }
    names = {f"<{label}>" for label in moved}
    stored = {
        name: [
            e | {"children": [c for c in e["children"] if c["id"] not in names]} for e in entries
        ]
        for name, entries in reference.stored.items()
        if name not in names
    }
    # The members have the group of the header before them, where a run gives them their own.
    groups = {call["label"]: call["group"] for call in seen.calls if call.get("group")}
    calls = [
        call | {"group": groups[call["label"]]} if call["label"] in groups.keys() & body else call
        for call in reference.calls
        if call["label"] not in moved
    ]
    return replace(reference, calls=calls, stored=stored)


def with_order_of(seen, reference):
    """Where the results differ only in their places, takes the run's. No call shows those."""

    def placeless(name):
        return re.sub(r"\[\d+\]", "[]", name)

    def form(value):
        return unordered(json.loads(placeless(text(value))))

    def is_alike(before, after):
        return form(before) == form(after)

    if form(reference.tree) != form(seen.tree):
        return reference
    stored = {name: found for name, found in reference.stored.items() if name == placeless(name)}
    left = {name: found for name, found in reference.stored.items() if name not in stored}
    # Each state of the run's needs one of Celery's that matches it, in whichever place.
    for matches in is_alike, is_failed_for_pending:
        for name, after in seen.stored.items():
            alike = (n for n in left if placeless(n) == placeless(name) and matches(left[n], after))
            if name not in stored and (match := next(alike, None)):
                before = left.pop(match)
                stored[name] = after if is_alike(before, after) else before
    stored |= {f"{name} in Celery": found for name, found in left.items()}
    return replace(reference, tree=seen.tree, stored=stored)


def with_first_failure_of(seen, reference, expected):
    """Where both show a `ChordError`, each for a task that has failed, takes the run's."""
    failed = "|".join(expected.failures)

    def unnamed(value):
        return re.sub(rf'"ChordError", "\w+ ({failed})"', "", text(value))

    def choose(own, others):
        return next((other for other in others if unnamed(other) == unnamed(own)), own)

    stored = {name: choose(own, [seen.stored.get(name)]) for name, own in reference.stored.items()}
    calls = [own if own in seen.calls else choose(own, seen.calls) for own in reference.calls]
    outcome = choose(reference.outcome, [seen.outcome])
    return replace(reference, outcome=outcome, stored=stored, calls=calls)


def without_leaked_groups(reference, seen):
    """A chord that replaces a task takes later steps into its body, where they get its group."""
    in_none = {call["label"] for call in seen.calls if call.get("group", "") is None}
    members = re.findall(r'"results": \[(.*?)\]', text(reference.tree))
    leaked = {label for label in in_none if not any(f"<{label}>" in found for found in members)}
    calls = [
        call | {"group": None} if call["label"] in leaked else call for call in reference.calls
    ]
    return replace(reference, calls=calls)


def without_more_errbacks(seen, reference):
    """Takes the errbacks that only ``seen`` called out of it, with their results."""
    calls, more = [], set()
    for call in seen.calls:
        if call["label"][0] != "e" or calls.count(call) < reference.calls.count(call):
            calls.append(call)
        else:
            more.add(f"<{call['label']}>")
    stored = {name: found for name, found in seen.stored.items() if name not in more}
    stored |= {name: found for name, found in reference.stored.items() if name in more}
    return replace(seen, calls=calls, stored=stored)


def differences(reference, seen, expected):
    if reference.tree != seen.tree:
        yield f"the result tree: {text(reference.tree)} became {text(seen.tree)}"
    if lost := reference.true_groups - seen.true_groups:
        yield f"no task has the id of the groups at {sorted(lost)}"
    has_more_failures = False
    for name in sorted(reference.stored.keys() | seen.stored.keys()):
        before, after = reference.stored.get(name, []), seen.stored.get(name, [])
        if expected.failed and is_failed_for_pending(before, after):
            has_more_failures = True
        elif before != after:
            yield f"stored for {name}: {contrast(before, after)}"
    # With more results that have failed, get() may come upon another failure first.
    may_differ = has_more_failures and is_due_failure(seen.outcome, expected)
    if reference.outcome != seen.outcome and not may_differ:
        yield f"get(): {text(reference.outcome)} became {text(seen.outcome)}"
    for label in sorted({call["label"] for call in reference.calls + seen.calls}):
        before, after = (calls_of(label, side) for side in (reference, seen))
        if before != after:
            yield f"calls of {label}: {contrast(before, after)}"


def calls_of(label, seen):
    calls = [call for call in seen.calls if call["label"] == label]
    return sorted(calls, key=lambda call: call.get("retries", 0))


def is_failed_for_pending(before, after):
    """Celery leaves some tasks that a failure cut off open for ever. A run may fail them."""
    lost = [entry for entry in before if entry not in after]
    gained = [entry for entry in after if entry not in before]
    return (
        len(before) == len(after)
        and all(entry["state"] in OPEN for entry in lost)
        and all(entry["state"] == "FAILURE" for entry in gained)
        and bool(gained)
    )


def contrast(before, after):
    """Leaves out the fields in which two lists of records agree."""
    if len(before) == len(after):
        pairs = list(zip(before, after, strict=True))
        keys = {key for a, b in pairs for key in a.keys() | b.keys() if a.get(key) != b.get(key)}
        before, after = ([{key: e.get(key) for key in keys} for e in s] for s in (before, after))
    return f"{text(before)} became {text(after)}"
