"""Gives the rig a result backend, and the tasks that these tests share."""

import pytest
from celery.exceptions import Ignore

from celery_tsumugi.broker import backend_states


def equip(rig):
    rig.app.conf.update(result_backend="cache+memory://", task_store_eager_result=True)
    rig.backend_is_down, rig.errors, rig.failing = False, [], set()

    def write_to_backend(writes):
        return [] if rig.backend_is_down else backend_states.write(rig.runtime.registry, writes)

    rig.broker.write_to_backend = write_to_backend

    @rig.task
    def part(*given, name):
        """Gives its name, or what it was given."""
        rig.calls.append(name)
        if name in rig.failing:
            raise RuntimeError(name)
        if name == "ignore":
            raise Ignore
        return [name, *given] if given else name

    @rig.task
    def called(request, error, traceback):
        rig.errors.append((request.id, type(error).__name__))

    @rig.task
    def sent(task_id):
        rig.errors.append((task_id, "sent"))

    rig.part = lambda name, **options: part.s(name=name).set(**options)
    rig.called, rig.sent = called, sent
    return rig


@pytest.fixture
def rig(rig):
    return equip(rig)


@pytest.fixture
def memory_rig(memory_rig):
    return equip(memory_rig)
