"""Run beside a worker. It never imports `depot.flows`, which discovery has to find."""

from contextlib import suppress

from celery import chord
from django.contrib.auth.models import Group
from django.db import connection, transaction
from django_celery_results.models import TaskResult

from django_tsumugi.conf import get_tsumugi

tsumugi = get_tsumugi()
renames = tsumugi.flows["renames"]
names = [f"group {number}" for number in range(20)]
assert tsumugi.settings.namespace == "depot"

with suppress(KeyError), transaction.atomic():
    renames.start_on_commit(["lost"], id="rolled-back")
    raise KeyError

with transaction.atomic():
    renames.start_on_commit(names, id="committed")
    assert tsumugi.runs() == []
    Group.objects.bulk_create(Group(name=name) for name in names)

assert [run.id for run in tsumugi.runs()] == ["renames:committed"]
assert list(tsumugi.run("renames:committed").wait(60).results.values()) == [1] * 20
assert sorted(Group.objects.values_list("name", flat=True)) == sorted(map(str.upper, names))

with transaction.atomic():
    inside = renames.start(["none"])
assert inside.wait(60).results == {"0": 0}

with transaction.atomic():
    renames.start(["none"], id="regretted")
    transaction.set_rollback(True)
survived = tsumugi.runs()[0].id == "renames:regretted"
assert survived == (connection.vendor == "postgresql")

rename, accumulate = map(tsumugi.app.signature, ("depot.flows.rename", "celery.accumulate"))
with transaction.atomic():
    canvas = chord(
        [rename.clone(["GROUP 1"]), rename.clone(["none"])], accumulate.clone((), {"index": 0})
    )
    tsumugi.start_on_commit(canvas, name="canvas", id="committed")
    assert tsumugi.runs(flow="canvas") == []
run = tsumugi.run("canvas:committed")
assert run.wait(60) == [1, 0]
ids = [*(member.id for member in run.async_result.parent), run.async_result.id]
rows = [TaskResult.objects.get(task_id=task_id) for task_id in ids]
assert [(row.status, row.result) for row in rows] == [("SUCCESS", r) for r in ("1", "0", "[1, 0]")]
