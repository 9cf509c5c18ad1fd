"""Celery's own faults. One excuses Celery only if the canvas has its form and shows its symptom.

The symptoms are those of `symptoms.departures`.
"""

from collections.abc import Callable
from typing import NamedTuple

import celery

from tests.differential.forms import (
    cut_off,
    failed_headers,
    fails,
    headers,
    is_parallel,
    stages,
    within,
)
from tests.differential.model import (
    body,
    ends_in_empty_group,
    kind,
    last,
    members,
    parts,
    plan,
    steps,
)

VERSION = celery.VERSION[:2]
FAULTS = []


class Case(NamedTuple):
    # The labels of the tasks that run and fail.
    failures: set
    # Links are handed down, to a chain's last step and to a replacement.
    has_links: bool


class Fault(NamedTuple):
    name: str
    symptoms: set
    example: str = ""
    # Is given each signature in the canvas, and the case.
    has_form: Callable | None = None
    # What the exception must say, if there is one.
    says: str = ""
    # No hang, crash, repeat or disorder comes of it, so a run may also do just as Celery does.
    may_be_kept: bool = False
    # It leaves a chord waiting whose errbacks a run has to call.
    loses_errbacks: bool = False
    # Its example does not show it each time.
    is_race: bool = False


UNBUILDABLE = Fault("the canvas cannot be built", set())
REFUSED = Fault("the call raises", {"refused"}, may_be_kept=True)


def fault(symptoms, example, since=(5, 0), before=(99, 0), **fields):
    def register(has_form):
        if since <= VERSION < before:
            name = has_form.__name__.replace("_", " ")
            FAULTS.append(Fault(name, set(symptoms.split()), example, has_form, **fields))
        return has_form

    return register


def recognise(call, expected, symptoms):
    """The faults that together explain all the symptoms, or none."""
    if "refused" in symptoms:
        return [REFUSED]
    sigs = list(within(call.canvas))
    has_links = "link" in call.options or any(sig["options"].get("link") for sig in sigs)
    case = Case(expected.failures, has_links)
    found = [
        fault
        for fault in FAULTS
        if fault.symptoms & symptoms.keys()
        and fault.says in symptoms.get("crashes", fault.says)
        and any(fault.has_form(sig, case) for sig in sigs)
    ]
    return found if set().union(*(fault.symptoms for fault in found)) >= symptoms.keys() else []


def drops_the_options_of(canvas):
    """Before 5.7, the `apply_async` of a map loses its links, its stamps and its frozen id."""
    return VERSION < (5, 7) and isinstance(canvas, celery.xmap | celery.xstarmap)


def has_replacing_chord(call):
    replacements = (plan(sig).get("becomes") for sig in within(call.canvas))
    return any(any(map(is_parallel, stages(new))) for new in replacements if new is not None)


@fault(
    "no-errback",
    "s('a', becomes=guarded(chord([s('b', fails='Boom')], s('c')), called('e'))) | s('d')",
    since=(5, 7),
    loses_errbacks=True,
)
def a_replacing_chord_loses_its_errbacks_to_the_steps_after_it(sig, case):
    new = plan(sig).get("becomes")
    # Celery makes a group a chord, by giving it a body.
    return new and any(map(is_parallel, cut_off(new, case.failures)[:1]))


@fault(
    "no-errback stray-id",
    "chord([s('a', fails='Boom')], chord([s('b')], guarded(s('c'), called('e'))))",
    loses_errbacks=True,
)
def a_failed_header_fails_a_body_that_is_a_chord_under_a_stray_id(sig, case):
    line = failed_headers(sig, case.failures)
    return line and is_parallel(line[1]) and len(line) > 2


@fault(
    "stray-id",
    "chord([s('a', fails='Boom')], guarded(s('b') | group([s('c'), s('d')]), called('e')))",
    since=(5, 7),
)
def a_failed_header_fails_a_body_that_ends_in_a_group_under_the_groups_id(sig, case):
    line = failed_headers(sig, case.failures)
    return len(line) > 2 and kind(line[-1]) == "group"


@fault(
    "join-error",
    "chord([s('a') | group([s('b', fails='Boom'), s('c')]), s('d')], group([s('f'), s('g')]))",
    since=(5, 7),
)
def the_join_of_a_header_with_a_group_in_it_loses_the_cause(sig, case):
    line = failed_headers(sig, case.failures)
    has_group = line and any(kind(last(member)) == "group" for member in members(line[0]))
    return has_group and kind(line[1]) == "group"


@fault("value", "chord([s('a') | group([s('b'), s('c')]), s('d', adds=s('f'))], s('g'))")
def the_join_of_a_header_with_a_group_in_it_loses_what_was_added(sig, _):
    inner = [member for header in headers(sig) for member in members(header)]
    return any("adds" in plan(m) for m in inner) and any(kind(last(m)) == "group" for m in inner)


@fault("value", "chain(s('a', becomes=chord([s('b')], s('c') | group([]))), s('d'))", since=(5, 7))
def an_empty_group_in_a_replacing_body_ousts_the_value_before_it(sig, _):
    new = plan(sig).get("becomes")
    chords = (part for part in within(new) if kind(part) == "chord") if new else ()
    return any(ends_in_empty_group(body(chord)) for chord in chords)


@fault("order", "chord([group([s('a'), s('b')])], s('c'))")
def a_nested_group_is_reversed(sig, _):
    return is_parallel(sig) and any(kind(m) == "group" and len(members(m)) > 1 for m in parts(sig))


@fault("extra value", "chord([s('a')], group([s('b'), s('c')])) | group([s('d'), s('f')])")
def what_follows_a_group_body_runs_for_each_member(sig, _):
    return kind(sig) == "chain" and any(
        kind(step) == "chord" and kind(last(step)) == "group" for step in steps(sig)[:-1]
    )


@fault("hangs", "s('a', fails='Boom') | group([s('b'), s('c')])")
def a_group_after_a_failure_stays_pending(sig, case):
    return any(map(is_parallel, cut_off(sig, case.failures)[1:]))


@fault(
    "hangs",
    "chord([chord([chord([s('a', fails='Boom')], s('b'))], s('c'))], s('d'))",
    loses_errbacks=True,
)
def a_failed_member_with_a_chord_in_it_does_not_report(sig, case):
    inner = (member for header in headers(sig) for member in members(header))
    return any(any(map(is_parallel, cut_off(member, case.failures))) for member in inner)


@fault("crashes missing value", "chunks(['m1'], 2) | s('a')", says="GroupResult is not JSON")
def chunks_as_a_task_gives_its_group_result(sig, _):
    if kind(sig) == "chain":
        return any(kind(step) == "chunks" for step in steps(sig))
    # One that is rebuilt from JSON has lost its class.
    return kind(sig) == "chunks" and not isinstance(sig, celery.chunks)


@fault(
    "crashes hangs missing",
    "linked(s('a', becomes=chord([s('b')], group([s('c'), s('d')]))), s('l'))",
    says="no attribute 'clone'",
)
def a_replacement_that_ends_in_a_group_body_cannot_take_a_link(sig, case):
    new = plan(sig).get("becomes")
    return case.has_links and new and kind(new) == "chord" and kind(last(new)) == "group"


@fault(
    "hangs missing",
    "chord([s('a'), s('b') | group([s('c'), chord([s('d')], s('f'))])], s('g'))",
    since=(5, 7),
)
def a_chord_in_a_group_that_ends_a_member_is_not_counted(sig, _):
    ends = (last(member) for header in headers(sig) for member in members(header))
    return any(kind(m) == "chord" for end in ends if kind(end) == "group" for m in members(end))


@fault(
    "hangs missing",
    "chord([s('a', becomes=chord([s('b')], s('c') | s('d')))], s('f'))",
    since=(5, 6),
)
def a_replacement_whose_body_is_a_chain_does_not_report(sig, _):
    new = plan(sig).get("becomes")
    return new and kind(new) == "chord" and kind(body(new)) == "chain"


@fault(
    "hangs missing value order unended members-errbacks",
    "s('a', becomes=chord([s('b')], group([s('c'), s('d')])))",
)
def a_replacing_chord_whose_body_is_a_group_gives_no_result(sig, _):
    new = plan(sig).get("becomes")
    return new and kind(new) == "chord" and kind(last(new)) == "group"


@fault(
    "unreached-order",
    "chain(s('a', fails='Boom'), group([s('b'), group([s('c') | s('d'), s('f')])]))",
)
def a_nested_group_is_reversed_though_it_is_not_reached(sig, case):
    unreached = (inner for stage in cut_off(sig, case.failures)[1:] for inner in within(stage))
    return any(a_nested_group_is_reversed(inner, case) for inner in unreached)


@fault(
    "first-failure",
    "chord([group([s('a', fails='Boom'), s('b', fails='Bang')])], s('c'))",
    is_race=True,
)
def a_header_with_a_group_in_it_names_a_later_failure(sig, case):
    return any(
        any(kind(last(part)) == "group" for part in parts(header))
        and sum(fails([member], case.failures) for member in members(header)) > 1
        for header in headers(sig)
    )


@fault(
    "stray-id",
    "guarded(chord([s('a', fails='Boom')], "
    "group([chord([s('b')], group([s('c'), s('d')])), s('f')])), called('e'))",
    since=(5, 7),
)
def a_failed_header_fails_a_member_of_its_body_under_a_groups_id(sig, case):
    line = failed_headers(sig, case.failures)
    inner = members(line[1]) if line and kind(line[1]) == "group" else ()
    return any(kind(last(member)) == "group" for member in inner)
