"""Values between a producer and a real worker, which have different hash seeds."""

import json

import pytest

from tests.cli.conftest import invoke
from tests.support import features
from tests.support.cluster import settle


@pytest.fixture(scope="module")
def c(new_shared_cluster):
    cluster = new_shared_cluster("values")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONHASHSEED", "random")
        cluster.worker()
    return cluster


def test_a_validator_that_holds_a_set_has_its_effect_once(c):
    assert c.checkout.start({"cents": 5, "region": "eu"}).wait(60).cents == 500


def test_an_unstorable_result_is_not_retried(c):
    failed, completed = c.tsumugi.start(c.promising), c.tsumugi.start(c.ignoring)
    assert settle(failed).error.startswith("UnstorableValueError")
    assert completed.wait(60) is None
    assert c.kit.effects(failed.id) == c.kit.effects(completed.id) == [()]


def test_a_task_from_the_command_line(c):
    given = '[12345678901234567.89, "2030-01-02", "3"]'
    printed = invoke(c.app, "start", "bill", "--input", given, "--wait", "--timeout", 60).stdout
    assert json.loads(printed) == "(Decimal('12345678901234567.89'), datetime.date(2030, 1, 2), 3)"
    refused = invoke(c.app, "start", "bill", "--input", given.replace('"3"', '"many"'), code=2)
    assert "count: Input should be a valid integer" in refused.stderr


@features.needs_pydantic_tasks
def test_a_secret_that_a_pydantic_task_returns_is_stored_as_it_is(c):
    assert c.tsumugi.start(c.log_in).wait(60).password.get_secret_value() == "abc"
