"""Run beside a worker. It never imports `depot.flows`, which discovery has to find."""

from contextlib import suppress

from django.contrib.auth.models import Group
from django.db import connection, transaction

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
