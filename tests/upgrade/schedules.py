"""A flow with a schedule. As a program, it is a worker of either release for one minute.

It is given the store's URL and the time, and prints its keeper's errors.
"""

import sys
from contextlib import closing

from tests.support.rig import Clock, ClockedStore, Rig
from tests.support.stores import OpenStore

NAMESPACE = "schedules"


def rig_of(store, boot):
    rig = Rig(ClockedStore(store, Clock()), boot=boot)

    @rig.workflow(name="report")
    def report(i, step):
        return boot

    return rig, report


if __name__ == "__main__":
    with closing(OpenStore(sys.argv[1], NAMESPACE).store) as store:
        rig, _ = rig_of(store, "old")
        rig.clock.now, rig.keeper_errors = float(sys.argv[2]), []
        rig.pass_time(60)
        print(*(type(error).__name__ for _, error in rig.keeper_errors))
