"""Celery's own faults. One excuses Celery only if the canvas has its form and shows its symptom.

The symptoms are those of `symptoms.departures`.
"""

from collections.abc import Callable
from typing import NamedTuple

import celery

from tests.differential.forms import cut_off, failed_headers, headers, is_parallel, stages, within
from tests.differential.model import (
    body,
    is_chain_to_group,
    is_empty,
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
    "crashes hangs",
    "chord([s('a', fails='Boom')], s('b') | s('c'))",
    before=(5, 6),
    says="task_id must not be empty",
    loses_errbacks=True,
)
def a_failed_header_cannot_fail_a_body_that_is_a_chain(sig, case):
    return failed_headers(sig, case.failures)


@fault(
    "hangs",
    "s('a', becomes=chord([s('b', fails='Boom')], s('c'))) | s('d')",
    before=(5, 7),
    loses_errbacks=True,
)
def a_failed_header_leaves_the_rest_of_its_chain_pending(sig, case):
    return failed_headers(sig, case.failures)


@fault(
    "order",
    "group([s('a'), s('b', becomes=group([s(label) for label in 'cdfghijkmn']))])",
    before=(5, 6),
)
def a_replacement_scrambles_its_members(sig, _):
    return "becomes" in plan(sig) and any(map(is_parallel, stages(sig)))


@fault(
    "crashes hangs missing",
    "linked(s('a') | chord([s('b')], s('c')), s('l'))",
    before=(5, 7),
    says="Cannot add link to group",
)
def a_chain_that_ends_in_a_chord_cannot_take_a_link(sig, case):
    return case.has_links and kind(sig) == "chain" and any(map(is_parallel, steps(sig)[-2:]))


@fault("no-link", "linked(s('a') | chord([], linked(s('b'), s('l1'))), s('l2'))", before=(5, 7))
def the_link_of_a_chain_ousts_those_of_a_body_with_no_header(sig, case):
    line = stages(sig) if case.has_links and kind(sig) == "chain" else []
    return len(line) > 1 and is_parallel(line[-2]) and not members(line[-2])


@fault("value", "chain(s('a'), s('b'), group([]))", before=(5, 7), may_be_kept=True)
def an_empty_group_in_a_chain_gives_its_value(sig, _):
    return kind(sig) == "chain" and any(kind(p) == "group" and is_empty(p) for p in parts(sig))


@fault(
    "order",
    "chord([s('a', adds=chord([s(label) for label in 'cdfghijkmn'], s('p')))], s('b'))",
    before=(5, 6),
)
def an_added_chord_scrambles_its_header(sig, _):
    return "adds" in plan(sig) and kind(plan(sig)["adds"]) == "chord"


@fault(
    "hangs missing value",
    "chord([s('a'), chord([s('b')], group([s('c')]))], s('d'))",
    before=(5, 7),
    is_race=True,
)
def a_member_that_ends_in_a_group_is_miscounted(sig, _):
    inner = (member for header in headers(sig) for member in members(header))
    return any(kind(last(member)) == "group" for member in inner)


@fault(
    "crashes hangs missing",
    "s('a', becomes=group([s('b'), chain()]))",
    before=(5, 7),
    says="list index out of range",
)
def a_replacement_cannot_hold_an_empty_chain(sig, _):
    inner = within(plan(sig)["becomes"]) if "becomes" in plan(sig) else ()
    return any(kind(part) == "chain" and is_empty(part) for part in inner)


@fault(
    "crashes revoked",
    "chord([s('a', fails='Boom')], group([s('b'), s('c')]))",
    since=(5, 6),
    before=(5, 7),
    says="TaskRevokedError",
    is_race=True,
)
def a_failed_header_revokes_a_group_body(sig, case):
    line = failed_headers(sig, case.failures)
    return line and kind(line[1]) == "group"


@fault(
    "hangs missing",
    "chord([s('a', becomes=chord([s('b')], s('c') | s('d')))], s('f'))",
    since=(5, 6),
)
def a_replacement_whose_body_is_a_chain_does_not_report(sig, _):
    new = plan(sig).get("becomes")
    return new and kind(new) == "chord" and kind(body(new)) == "chain"


@fault(
    "crashes hangs missing",
    "guarded(chord([s('a')], s('b') | group([s('c'), s('d')])), called('e'))",
    before=(5, 4),
    # The body's errback fails the body, which as a chain has no id.
    says="task_id must not be empty",
)
def a_body_that_ends_in_a_group_cannot_take_an_errback(sig, _):
    is_guarded = kind(sig) == "chord" and body(sig)["options"].get("link_error")
    return is_guarded and kind(body(sig)) == "chain" and kind(last(sig)) == "group"


@fault("relinks", "linked(s('a', becomes=s('b') | s('c')), s('l'))", before=(5, 7))
def a_replacing_chain_calls_its_links_twice(sig, case):
    new = plan(sig).get("becomes")
    return case.has_links and new and kind(new) == "chain"


@fault(
    "hangs missing value unended",
    "s('a', becomes=s('b') | group([s('c'), s('d')]))",
    before=(5, 7),
)
def a_replacing_chain_that_ends_in_a_group_gives_no_result(sig, _):
    return "becomes" in plan(sig) and is_chain_to_group(plan(sig)["becomes"])


@fault(
    "crashes hangs missing",
    "guarded(s('a', becomes=s('b') | group([s('c'), s('d')])), sent('e'))",
    before=(5, 4),
    says="no attribute 'clone'",
)
def a_replacing_chain_that_ends_in_a_group_cannot_take_an_errback(sig, _):
    return "becomes" in plan(sig) and is_chain_to_group(plan(sig)["becomes"])
