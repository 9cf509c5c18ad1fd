"""Questions about the form of a built canvas, and about where in it a failure falls."""

from itertools import pairwise

from tests.differential.model import body, kind, last, members, parts, plan, steps


def within(sig):
    """It and every signature in it, with replacements and additions."""
    yield sig
    if kind(sig) in ("task", "chunks"):
        inner = [plan(sig)[key] for key in ("becomes", "adds") if key in plan(sig)]
    else:
        inner = parts(sig) + ([body(sig)] if kind(sig) == "chord" else [])
    for part in inner:
        yield from within(part)


def fails(sigs, failures):
    """Tells whether a task in any of them runs and fails."""
    for inner in (inner for sig in sigs for inner in within(sig)):
        if failures & own_labels(inner):
            return True
    return False


def own_labels(sig):
    labels = [label for _, label, _ in sig["kwargs"].get("it", ())]
    return {sig["kwargs"].get("label"), *labels} - {None}


def stages(sig):
    """The tasks and groups that run one after another. A chord stands for its header."""
    if kind(sig) == "chain":
        return [stage for step in steps(sig) for stage in stages(step)]
    if kind(sig) == "chord":
        return [sig, *stages(body(sig))]
    return [sig, *stages(plan(sig)["becomes"])] if "becomes" in plan(sig) else [sig]


def is_parallel(sig):
    return kind(sig) in ("group", "chord")


def stage_fails(stage, failures):
    if is_parallel(stage):
        return fails(parts(stage), failures)
    return "becomes" not in plan(stage) and fails([stage], failures)


def cut_off(sig, failures):
    """The stage that fails and those after it, or nothing."""
    line = stages(sig)
    return next((line[i:] for i, stage in enumerate(line) if stage_fails(stage, failures)), [])


def headers(sig):
    """The groups that Celery makes into chords' headers here."""
    if kind(sig) == "chain":
        return [step for step in steps(sig)[:-1] if kind(step) == "group"]
    if "becomes" in plan(sig):
        return [stage for stage in stages(sig)[-1:] if kind(stage) == "group"]
    return [sig] if kind(sig) == "chord" else []


def failed_headers(sig, failures):
    """The header that fails and the stages after it, or nothing."""
    line = cut_off(sig, failures)
    return line if len(line) > 1 and is_parallel(line[0]) else []


def bodies_after_a_replacing_chord(canvas):
    """The labels of later chords' bodies, to which Celery leaks that chord's group."""
    found = set()
    for sig in within(canvas):
        line = stages(sig)
        for index, stage in enumerate(line):
            own = stages(stage) if "becomes" in plan(stage) else []
            if any(map(is_parallel, own)):
                for before, after in pairwise(line[index + len(own) :]):
                    if is_parallel(before) and kind(after) != "chord":
                        # A body that is a chain gives the group to its last step.
                        ends = [after, last(before)] if kind(before) == "chord" else [after]
                        bodies = [
                            each
                            for end in ends
                            for each in (members(end) if kind(end) == "group" else [end])
                        ]
                        found.update(*(own_labels(s) for each in bodies for s in stages(each)))
    return found


def group_bodies(canvas):
    """The labels of the tasks in a group that is the body of a replacing chord."""
    chords = (plan(sig).get("becomes") for sig in within(canvas))
    ends = (last(new) for new in chords if new and kind(new) == "chord")
    inner = (each for end in ends if kind(end) == "group" for each in within(end))
    return set().union(*map(own_labels, inner))
