"""Tasks whose messages do not simply go to a queue and wait there."""

import time

from kombu import Exchange, Queue

from celery_tsumugi import Tsumugi
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)

main = app.conf.task_default_queue
# The higher number goes last on Redis, and first on RabbitMQ.
is_redis = app.conf.broker_url.startswith("redis")
topics = Exchange(f"{main}-topics", "topic")
app.conf.task_queues = [
    Queue(main, Exchange(main), main, queue_arguments={"x-max-priority": 9}),
    Queue(f"{main}-bound", topics, "jobs.#"),
    Queue(f"{main}-idle", Exchange(f"{main}-idle"), f"{main}-idle"),
]
app.conf.task_routes = {"routed": {"exchange": topics.name, "routing_key": "jobs.small"}}
app.conf.task_default_priority = None if is_redis else 5


def work():
    if not kit.is_open("hurry"):
        time.sleep(0.3)


humble = app.task(name="humble", priority=9 if is_redis else 1)(work)
routed = app.task(name="routed")(work)
self_routed = app.task(name="self_routed", exchange=topics.name, routing_key="jobs.small")(work)
perishable = app.task(name="perishable", expires=1)(work)


@app.task
def nothing():
    pass
