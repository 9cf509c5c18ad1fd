"""A worker that has the task but no `Tsumugi`."""

from tests.apps.kit import Kit

kit = Kit()
app = kit.app


@app.task(name="anything")
def anything(*args, **kwargs):
    kit.record("anything", "ran")
