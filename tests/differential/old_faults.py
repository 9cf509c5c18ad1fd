"""The faults that Celery has mended by 5.7. Importing this adds them to `faults.FAULTS`."""

from tests.differential import faults
from tests.differential.faults import fault
from tests.differential.forms import (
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
    is_chain_to_group,
    is_empty,
    kind,
    last,
    members,
    parts,
    plan,
    steps,
)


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


@fault(
    "stray-id",
    "guarded(chain(chord([s('a', fails='Boom')], s('b')), s('c')), sent('e'))",
    since=(5, 4),
    before=(5, 7),
)
def a_failed_header_fails_a_body_that_is_a_chain_under_the_headers_id(sig, case):
    return len(failed_headers(sig, case.failures)) > 2


@fault(
    "first-failure",
    "s('a', becomes=group([s('b', fails='Boom', retries=2), s('c', fails='Bang')]))",
    before=(5, 6),
    is_race=True,
)
def a_replacement_names_whichever_member_has_failed_first(sig, case):
    line = stages(sig) if "becomes" in plan(sig) else ()
    groups = filter(is_parallel, line)
    return any(sum(fails([m], case.failures) for m in members(g)) > 1 for g in groups)


@fault("hangs unended", "s('a', becomes=chain(s('b'), s('c'), group([])))", before=(5, 7))
def a_replacement_that_ends_in_an_empty_group_gives_no_result(sig, _):
    return "becomes" in plan(sig) and ends_in_empty_group(plan(sig)["becomes"])


@fault("hangs missing", "chord([s('a'), chain(s('b'), s('c'), group([]))], s('d'))", before=(5, 7))
def a_member_that_ends_in_an_empty_group_does_not_report(sig, _):
    return any(ends_in_empty_group(m) for header in headers(sig) for m in members(header))


@fault(
    "parent",
    "s('a', becomes=s('b')) | group([s('c'), s('d')]) | (s('f') | s('g'))",
    before=(5, 5),
)
def the_parent_of_a_body_depends_on_an_earlier_replacement(sig, _):
    line = stages(sig)
    after = (line[n + 1 : -2] for n, stage in enumerate(line) if "becomes" in plan(stage))
    return any(map(is_parallel, next(after, ())))


@fault(
    "crashes hangs missing",
    "guarded(s('a', becomes=chord([s('b')], group([s('c'), s('d')]))), sent('e'))",
    before=(5, 4),
    says="no attribute 'clone'",
)
def a_replacement_that_ends_in_a_group_body_cannot_take_an_errback(sig, case):
    return faults.a_replacing_chord_whose_body_is_a_group_gives_no_result(sig, case)
