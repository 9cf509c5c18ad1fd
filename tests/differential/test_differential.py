"""Random canvases mean the same as runs as they do on plain Celery."""

import pytest

from tests.differential import faults
from tests.differential.comparing import compare
from tests.differential.generator import describe
from tests.differential.trials import PlainTrial

SEEDS = range(60)
# Older releases err on more canvases.
LEAST_SHARE = 0.8 if faults.VERSION >= (5, 7) else 0.5


@pytest.fixture(scope="module")
def c(new_shared_cluster):
    cluster = new_shared_cluster("canvases")
    # Celery may block a process for a second while it joins a chord.
    cluster.worker("-c", "4")
    return cluster


def report(verdicts):
    return "\n".join(str(verdict) for verdict in verdicts if verdict.differences)


def test_a_run_does_what_celery_does(c):
    verdicts = compare(c, [describe(seed) for seed in SEEDS])
    assert not report(verdicts), report(verdicts)
    assert sum(not verdict.faults for verdict in verdicts) >= LEAST_SHARE * len(SEEDS)


def test_each_fault_of_celery_is_real_and_a_run_is_free_of_it(c):
    verdicts = compare(c, [fault.example for fault in faults.FAULTS])
    for fault, verdict in zip(faults.FAULTS, verdicts, strict=True):
        assert fault.name in verdict.faults or fault.is_race
    assert not report(verdicts), report(verdicts)


# Forms that few seeds have. In most, some Celery leaks or loses something.
ODDITIES = [
    "chain(s('a', becomes=group([s('b'), s('c')])), s('d'), chord([s('f')], s('g')))",
    "s('a', retries=1, becomes=chord([s('b', fails='Boom')], s('c'))) | s('d')",
    "group([s('a') | group([s('b'), s('c')]) | chain(s('d'))])",
    "linked(s('a', becomes=chain(chord([s('b')], s('c')))), si('l'))",
    "chain(group([s('a'), s('b')]), s('c', becomes=chord([s('d')], s('f'))), s('g'))",
    "call(chord([s('a', fails='Boom')], chord([s('b')], s('c'))), link_error=called('e'))",
    "chain(s('a', becomes=chain(group([s('b'), s('c')]), s('d'), s('f'))), s('g'))",
    "chord([s('a')], s('b') | group([s('c'), group([])]))",
    "guarded(s('a', becomes=chord([s('b', fails='Boom')], group([s('c'), s('d')]))), called('e'))",
    "guarded(s('a', becomes=chord([s('b')], group([s('c', fails='Boom'), s('d')]))), sent('e'))",
    "chain(s('a', becomes=chord([s('b')], group([s('c'), s('d')]))), s('f'), s('g'))",
    "chain(s('a', becomes=chord([], group([s('b'), s('c')]))), s('d'))",
    "chain(s('a', becomes=chord([], group([]))), s('b'))",
    "s('a', becomes=chord([], group([])))",
    "s('a', becomes=chord([s('b')], group([])))",
    "s('a', becomes=s('b') | group([]))",
    "chord([s('a'), chord([], group([]))], s('b'))",
    "frozen(stamped(linked(xmap(['m1']), si('l')), red='x'))",
]


def test_a_run_does_what_celery_does_with_rare_forms(c):
    verdicts = compare(c, ODDITIES)
    assert not report(verdicts), report(verdicts)


def test_a_lone_map_loses_its_options_only_where_the_harness_makes_up_for_that(c):
    canvas = c.map_item.map([])
    frozen = canvas.freeze().id
    assert (canvas.apply_async(queue="unserved").id != frozen) == faults.drops_the_options_of(
        canvas
    )


# The source, a part of it, what the second execution has in its place, and what gives it away.
PLANTS = [
    ("s('a', 1) | s('b')", "1", "2", "get()"),
    ("s('a', fails='Boom') | s('b')", "Boom", "Bang", "stored for <result>"),
    ("s('a', retries=1)", "1", "2", "calls of a"),
    ("stamped(s('a'), red='x')", "x", "y", "stamps"),
    ("linked(s('a'), si('l'))", "linked(s('a'), si('l'))", "s('a')", "children"),
    ("guarded(s('a', fails='Boom'), sent('e'))", "sent", "called", "calls of e"),
    ("s('a') | si('b') | si('c')", "s('a') | si('b')", "si('b') | si('a')", "parent"),
    ("chord([s('a'), s('b')], si('c'))", "s('a'), s('b')", "s('b'), s('a')", "the result tree"),
]


def test_planted_differences_are_found(c):
    changed = {source: source.replace(old, new) for source, old, new, _ in PLANTS}

    class PlantedTrial(PlainTrial):
        def __init__(self, c, source, log):
            super().__init__(c, changed[source], log)

    for (*_, sign), verdict in zip(PLANTS, compare(c, list(changed), PlantedTrial), strict=True):
        assert sign in "\n".join(verdict.differences), verdict
