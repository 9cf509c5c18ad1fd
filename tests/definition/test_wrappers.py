"""Arguments are named and converted by what a decorated task really takes."""

from dataclasses import dataclass
from functools import wraps

import pytest

from celery_tsumugi import Args


@dataclass
class Order:
    number: int


@dataclass
class Session:
    url: str


def charge(order: Order, amount: int):
    return [order.number, amount]


def charge_in(session: Session, order: Order, amount: int):
    return charge(order, amount)


def charge_with(order: Order, amount: int, session: Session):
    return charge(order, amount)


def passes_on(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def keeps_self(function):
    @wraps(function)
    def wrapper(self, *args, **kwargs):
        print(self.name, *args)
        return function(*args, **kwargs)

    return wrapper


def keeps_self_and_names_the_rest(function):
    @wraps(function)
    def wrapper(self, order, amount):
        return function(order, amount)

    return wrapper


def injects_first(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(Session("db"), *args, **kwargs)

    return wrapper


def injects_by_name(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, session=Session("db"), **kwargs)

    return wrapper


TASKS = {
    "passes on": (passes_on(charge), {}),
    "keeps self": (keeps_self(charge), {"bind": True}),
    "names the rest": (keeps_self_and_names_the_rest(charge), {"bind": True}),
    "injects first": (injects_first(charge_in), {}),
    "injects by name": (injects_by_name(charge_with), {}),
    "stacked": (passes_on(keeps_self(injects_first(charge_in))), {"bind": True}),
    "retried": (keeps_self(charge), {"bind": True, "autoretry_for": (OSError,)}),
}


@pytest.mark.parametrize("case", TASKS)
@pytest.mark.parametrize("given", [Args({"number": 7}, 100), [{"number": "7"}, "100"]], ids=type)
def test_arguments_reach_the_parameters_that_they_are_meant_for(memory_rig, case, given):
    function, options = TASKS[case]
    task = memory_rig.task(function, name="charge", **options)
    run = memory_rig.tsumugi.start(task, given)
    memory_rig.drain()
    status = run.status()
    assert status.result == [7, 100]
    assert status.input == {"order": {"number": 7}, "amount": 100}
