"""Planned canvases as real signatures, and the tasks in them. These go through Celery's tracer."""

from contextlib import suppress

from celery import chain, chord, group
from celery.exceptions import Ignore, Reject

from celery_tsumugi.body.attempt import current_attempt
from celery_tsumugi.definition.canvas import recorder
from celery_tsumugi.errors import AttemptTimeoutError
from celery_tsumugi.worker.errbacks import Errbacks
from tests.simulator.canvases import PARTS, Group, value_of


class PartError(Exception):
    pass


def register(app):
    recorder.install()

    def part(self, *given, name):
        return _perform(self, current_attempt.get(), given, name)

    def called(request, error, traceback):
        current_attempt.get().registry.program.monitor.canvases.errback_called(request.id)

    def sent(task_id):
        pass

    for name in PARTS:
        throws = PartError, AttemptTimeoutError
        app.task(name=name, shared=False, bind=True, throws=throws)(part)
    for errback in called, sent:
        app.task(name=errback.__name__, shared=False)(errback)
    app.register_task(Errbacks())


def signature(app, steps):
    sigs = [_step(app, step) for step in steps]
    if len(sigs) == 2 and isinstance(steps[0], Group):
        return chord(*sigs, app=app)
    return chain(*sigs, app=app) if sigs[1:] else sigs[0]


def _step(app, step):
    if isinstance(step, Group):
        return group([signature(app, member) for member in step.members], app=app)
    sig = app.tasks[step.task].signature((), {"name": step.name}, immutable=step.immutable)
    if step.countdown:
        sig.set(countdown=step.countdown)
    if step.link:
        sig.link(signature(app, step.link))
    if step.errback:
        sig.link_error(app.tasks[step.errback].s())
    return sig


def _perform(task, attempt, given, name):
    program, request = attempt.registry.program, task.request
    plan, part = program.plan, program.plan.canvases.parts[name]
    execution = program.monitor.body_started(attempt)
    program.monitor.canvases.part_started(attempt.node, name, list(given))
    path = f"{attempt.node.run.id} {attempt.node.id}"
    program.calls[path].append(given)
    number = len(program.calls[path])
    program.world.tally[f"parts that {part.act}"] += 1
    if part.act == "progress":
        with suppress(ConnectionError):
            task.update_state(state="PROGRESS", meta=number)
    for steps in part.added:
        task.add_to_chord(signature(task.app, steps))
    program.take_time(path, number)
    execution.raised = True
    if plan.fails(path, number):
        raise Reject(path) if plan.chance(path, "rejects", number) < 0.2 else PartError(path)
    if part.act == "retry" and not request.retries:
        raise task.retry(countdown=0.3)
    if part.act == "requeue" and not request.delivery_info.get("redelivered"):
        raise Reject(path, requeue=True)
    execution.raised = False
    if part.act == "ignore":
        raise Ignore
    if part.act == "replace":
        return task.replace(signature(task.app, part.replacement))
    if part.act == "halt":
        request.chain = None
    execution.result = value_of(name, given)
    return execution.result
