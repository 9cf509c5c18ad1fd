"""What the apps in this folder share. `tests.support.cluster` hands them their settings."""

import json
import os
import time
from pathlib import Path

from celery import Celery

CONFIG = "TSUMUGI_TEST_CONFIG"


class Kit:
    """Side effects go to a file outside the store, and gates are files that the test creates."""

    def __init__(self):
        config = json.loads(os.environ[CONFIG])
        self.folder = Path(config.pop("folder"))
        self.app = Celery("test", set_as_current=config.pop("is_worker"))
        self.app.conf.update(config)

    def record(self, *entry):
        with open(self.folder / "effects", "a") as effects:
            effects.write(json.dumps(entry) + "\n")

    def effects(self, *start):
        path = self.folder / "effects"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        entries = (tuple(json.loads(line)) for line in lines)
        return [entry[len(start) :] for entry in entries if entry[: len(start)] == start]

    def is_open(self, gate):
        return (self.folder / f"gate-{gate}").exists()

    def open(self, gate):
        (self.folder / f"gate-{gate}").touch()

    def pass_gate(self, gate):
        give_up = time.monotonic() + 120
        while not self.is_open(gate):
            assert time.monotonic() < give_up, f"gate {gate} was never opened"
            time.sleep(0.01)
