"""A task decorator above one of ours is refused, as early as Celery lets us see it."""

import functools

import pytest
from celery import Celery, shared_task

from celery_tsumugi import FlowDefinitionError, Tsumugi


def charge():
    pass


OURS = {
    "performer": (lambda t: t.performer(charge), "put @tsumugi.performer above"),
    "performer()": (lambda t: t.performer(max_attempts=2)(charge), "wrong order"),
    "workflow": (lambda t: t.workflow(name="w")(lambda i, step: None), "'w' is a flow or a"),
    "flow": (lambda t: t.flow(name="f")(lambda f: f.wait_for_event("go")), "remove the @app.task"),
}
ours = pytest.mark.parametrize(("make", "said"), OURS.values(), ids=list(OURS))
with_options = pytest.mark.parametrize("options", [None, {}, {"name": "n", "shared": False}])


@pytest.fixture
def app(monkeypatch):
    # Celery offers shared tasks to every app of the process.
    monkeypatch.setattr("celery._state._on_app_finalizers", set())
    monkeypatch.setattr("celery._state._apps", set())
    made = Celery(set_as_current=False)
    Tsumugi(made)
    return made


def apply(decorator, options, target):
    return decorator(target) if options is None else decorator(**options)(target)


@ours
@with_options
@pytest.mark.parametrize("finalized", [False, True])
def test_app_task_is_refused_at_import(app, make, said, options, finalized):
    if finalized:
        app.finalize()
    made = make(app.tsumugi)
    with pytest.raises(FlowDefinitionError, match=said):
        apply(app.task, options, made)


@ours
@with_options
def test_shared_task_is_refused_when_the_app_loads_its_tasks(app, make, said, options):
    apply(shared_task, options, make(app.tsumugi))
    with pytest.raises(FlowDefinitionError, match=said):
        app.finalize()


@ours
@with_options
def test_shared_task_is_refused_at_import_once_the_app_is_finalized(app, make, said, options):
    app.finalize()
    made = make(app.tsumugi)
    with pytest.raises(FlowDefinitionError, match=said):
        apply(shared_task, options, made)


def test_a_decorator_between_the_two_hides_nothing(app):
    with pytest.raises(FlowDefinitionError, match="decorators of 'charge'"):
        app.task(functools.wraps(app.tsumugi.performer(charge))(lambda: None))


def test_the_right_order_keeps_the_options_and_leaves_the_app_lazy(app):
    @app.tsumugi.performer(max_attempts=2)
    @app.task(name="charge", bind=True)
    def charge(self):
        return self.name

    assert not app.finalized
    assert (charge(), app.tsumugi.performers) == ("charge", ["charge"])


def test_calling_a_workflow_names_the_cure(app):
    with pytest.raises(TypeError, match=r"use its start\(\)"):
        app.tsumugi.workflow(name="w")(lambda i, step: None)(1)
