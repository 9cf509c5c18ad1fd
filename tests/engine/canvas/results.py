"""Reads Celery's result backend by the names of a test's tasks."""

from celery import uuid


class Results:
    def __init__(self, rig):
        self.rig, self.ids = rig, {}

    def part(self, name, **options):
        self.ids[name] = uuid()
        return self.rig.part(name, task_id=self.ids[name], **options)

    def __getitem__(self, name):
        return self.rig.app.backend.get_task_meta(self.ids[name], cache=False)

    @property
    def states(self):
        return {name: self[name]["status"] for name in self.ids}

    def error(self, name):
        return type(self[name]["result"]).__name__
