"""An `amqp` class that adds the thread's tenant to every message."""

import threading

from celery import signals
from celery.app.amqp import AMQP

from celery_tsumugi import Args, Tsumugi
from tests.apps.kit import Kit

current = threading.local()


class TenantAMQP(AMQP):
    def as_task_v2(self, *args, **kwargs):
        message = super().as_task_v2(*args, **kwargs)
        if tenant := getattr(current, "tenant", None):
            message.headers["tenant"] = tenant
        return message


kit = Kit()
app = kit.app
app.amqp_cls = TenantAMQP
tsumugi = Tsumugi(app)


@signals.task_prerun.connect
def enter(task, **_):
    current.tenant = task.request.get("tenant")


@tsumugi.performer(concurrency_key=lambda i, d: "one", key_concurrency=1)
@app.task(bind=True, name="whose")
def whose(self, mark):
    kit.pass_gate("go")
    kit.record(mark, self.request.get("tenant"))


@tsumugi.flow
def twice(f):
    first = f.node("first", whose, input=lambda i, d: Args(i))
    f.node("second", whose, after=[first], input=lambda i, d: Args(i))
