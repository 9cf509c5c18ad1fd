"""Release 0.1.0 does not know the patterns that stand for beat's schedules."""

import subprocess
import sys
from contextlib import closing
from datetime import timedelta

import pytest
from celery.schedules import crontab

from tests.support.stores import OpenStore
from tests.upgrade import schedules
from tests.upgrade.test_rolling import old_root  # noqa: F401


@pytest.mark.parametrize("cron", [timedelta(days=1), crontab(0, 9, "mon", "1-7")], ids=repr)
def test_the_old_release_leaves_an_occurrence_to_the_new(old_root, redis_server, cron):  # noqa: F811
    with closing(OpenStore(redis_server.url, schedules.NAMESPACE).store) as store:
        rig, report = schedules.rig_of(store, "new")
        report.upsert_schedule("beat", cron=cron)
        [before] = report.schedules()
        due = before.next_run_at.timestamp()
        command = [sys.executable, "-m", schedules.__name__, redis_server.url, str(due)]
        errors = subprocess.check_output(command, cwd=old_root, text=True).split()
        assert set(errors) == {"CronSimError"} and len(errors) < 20
        assert report.schedules() == [before]
        rig.clock.now = due + 60
        rig.pass_time(120)
        run_id = f"report:beat-{before.next_run_at:%Y%m%dT%H%M%SZ}"
        assert rig.tsumugi.run(run_id).wait(0) == "new"
        report.remove_schedule("beat")


def test_the_old_release_keeps_a_pause_and_deletes_a_tagged_run(old_root, redis_server):  # noqa: F811
    opened = OpenStore(redis_server.url, schedules.NAMESPACE)
    with closing(opened.store) as store:
        rig, report = schedules.rig_of(store, "new")
        report.upsert_schedule("held", cron="@hourly")
        report.pause_schedule("held")
        report.start(tags={"order": 1041})
        rig.drain()
        rig.clock.now += 86400
        command = [sys.executable, "-m", schedules.__name__, redis_server.url, str(rig.clock.now)]
        assert subprocess.check_output(command, cwd=old_root, text=True).split() == []
        assert rig.tsumugi.runs(group="held") == rig.tsumugi.runs(tags={"order": 1041}) == []
        assert opened.keys() >= {"tags", "tag:order=1041"}
        rig.pass_time(3601)
        assert [key for key in sorted(opened.keys()) if key.startswith("tag")] == []
        report.remove_schedule("held")
