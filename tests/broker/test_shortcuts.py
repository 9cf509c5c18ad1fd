from random import Random

import pytest
from celery import Celery

from celery_tsumugi.broker import shortcuts

VALUES = (
    None,
    True,
    0,
    -7,
    2**70,
    1.5,
    1e300,
    "",
    "id-1",
    "it's",
    'a "b"',
    "a\\b",
    "\n",
    "é",
    [1],
    {},
)


@pytest.mark.parametrize("longest", [0, 12, 30, 1024])
def test_celery_would_have_found_the_same(longest):
    amqp, rng, used = Celery(set_as_current=False).amqp, Random(0), set()
    amqp.argsrepr_maxsize = amqp.kwargsrepr_maxsize = longest
    for _ in range(500):
        args = tuple(rng.choices(VALUES, k=rng.randrange(4)))
        kwargs = {rng.choice(["a", "b", "it's"]): each for each in rng.sample(VALUES, len(args))}
        options = {}
        used.update(shortcuts.add(amqp, args, kwargs, options))
        expected = amqp.as_task_v2("id", "task", args, kwargs).headers
        assert options == {name: expected[name] for name in options}
    assert used == ({"origin", "argsrepr", "kwargsrepr"} if longest else {"origin"})


def test_what_the_caller_or_a_route_has_given_stays():
    options = {"argsrepr": "(hidden)"}
    added = shortcuts.add(Celery(set_as_current=False).amqp, ("secret",), {}, options)
    assert options["argsrepr"] == "(hidden)"
    assert sorted(added) == ["kwargsrepr", "origin"]
