"""Another service: it has `Tsumugi` and some tasks, but no flow."""

from celery_tsumugi import Tsumugi, context
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)


@app.task(name="remote.square")
def square(number):
    return number * number


@tsumugi.performer(max_attempts=3, backoff=lambda attempt: 0.05 * attempt)
@app.task(name="remote.flaky")
def flaky():
    if context().attempt < 3:
        raise ConnectionError
    return context().attempt
