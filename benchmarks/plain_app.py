"""A Celery app that has never heard of runs."""

from benchmarks import tasks
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
noop, hop = tasks.register(app)
