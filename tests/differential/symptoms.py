"""The ways in which an execution can depart from the model."""

from collections import Counter

from tests.differential.observing import HANGS, in_order, text

OWN_ERRORS = ("BoomError", "BangError")
# Once all is quiet, these states last for ever. A replaced task stays at RETRY if it had retried.
OPEN = "PENDING", "RETRY"


def departures(seen, expected):
    """By symptom, the first sign of it."""
    if seen.outcome[0] == "refused":
        return {"refused": f"the call raises {seen.outcome[1]}: {seen.outcome[2]}"}
    found = {}
    for check in of_outcome, of_calls, of_stored, of_tree, of_tracer:
        for symptom, sign in check(seen, expected):
            found.setdefault(symptom, sign)
    return found


def of_outcome(seen, expected):
    outcome = seen.outcome
    if outcome == HANGS:
        yield "hangs", "get() hangs"
    elif outcome[0] == "raises":
        if not is_due_failure(outcome, expected):
            yield "crashes", f"get() raises {outcome[1]}: {outcome[2]}"
    elif expected.failed:
        yield "value", f"get() gives {text(outcome[1])}, not an exception"
    else:
        yield from mismatch("get() gives", outcome[1], in_order(expected.value, expected.adders))


def of_calls(seen, expected):
    # Labels of links and errbacks start with "l" and "e".
    calls = [[c["label"], c["args"], c["kwargs"]] for c in seen.calls if c["label"][0] not in "le"]
    counts, due_counts = (Counter(call[0] for call in side) for side in (calls, expected.calls))
    if extra := counts - due_counts:
        yield "extra", f"too many calls of {', '.join(extra)}"
    else:
        links = Counter(
            (c["label"], c["parent"], c["retries"]) for c in seen.calls if c["label"][0] == "l"
        )
        if repeated := [label for (label, *_), count in links.items() if count > 1]:
            yield "relinks", f"one task calls its link {', '.join(repeated)} more than once"
    if missing := due_counts - counts:
        yield "missing", f"too few calls of {', '.join(missing)}"
    due = {label: rest for label, *rest in in_order(expected.calls, expected.adders)}
    for label, *rest in calls:
        yield from mismatch(f"{label} gets", rest, due.get(label, rest))


def of_stored(seen, expected):
    """An immutable step or an earlier failure can hide these from `get()`."""
    for name, entries in seen.stored.items():
        for entry in entries:
            state, value = entry["state"], entry["value"]
            if state == "REVOKED":
                yield "revoked", f"{name} is REVOKED"
            elif state == "FAILURE" and value[0] not in (*OWN_ERRORS, "ChordError"):
                yield "crashes", f"{name} is stored as {value[0]}: {value[1]}"
            elif state in OPEN and labels(name) & expected.end_in_groups:
                yield "unended", f"{name} stays {state}"
            elif state == "SUCCESS":
                for label in expected.replaced.keys() & labels(name):
                    due = in_order(expected.replaced[label], expected.adders)
                    yield from mismatch(f"{name} is stored as", value, due)


def of_tree(seen, expected):
    ranks = {label: rank for rank, label in enumerate(expected.inflows)}
    todo = [seen.tree]
    while todo:
        if node := todo.pop():
            members = node.get("results", [])
            todo += [node.get("parent"), *members]
            ran = (last_that_ran(member, ranks.keys()) for member in members)
            order = [min(map(ranks.get, found)) for found in ran if found]
            if order != sorted(order):
                yield "order", f"a group's results are {[member['id'] for member in members]}"


def last_that_ran(member, ran):
    """A failure may have cut a member short, so that only an earlier step tells which it is."""
    while member:
        inner = (last_that_ran(each, ran) for each in member.get("results", ()))
        if found := (labels(member["id"]) & ran).union(*inner):
            return found
        member = member.get("parent")
    return set()


def of_tracer(seen, _):
    for crash in seen.crashes:
        yield "crashes", f"the tracer raises {crash}"


def labels(name):
    """Of the tasks that ran under the id with this name."""
    return set(name.strip("<>").split(" ")[0].split("/"))


def states(seen):
    return {entry["state"] for entries in seen.stored.values() for entry in entries}


def is_due_failure(outcome, expected):
    if not (expected.failed and outcome[0] == "raises"):
        return False
    _, name, message = outcome
    if name == "ChordError":
        name, _, message = message.partition(" ")
    return name in OWN_ERRORS and message in expected.failures


def mismatch(what, value, due):
    if value != due:
        symptom = "order" if unordered(value) == unordered(due) else "value"
        yield symptom, f"{what} {text(value)}, not {text(due)}"


def unordered(value):
    if isinstance(value, dict):
        return {key: unordered(item) for key, item in value.items()}
    return sorted(map(unordered, value), key=text) if isinstance(value, list) else value
