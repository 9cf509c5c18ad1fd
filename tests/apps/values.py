"""Values that cross from one process to another."""

from datetime import date
from decimal import Decimal
from functools import partial
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, SecretStr

from celery_tsumugi import Args, Backoff, FlowBuilder, Tsumugi, context
from tests.apps.kit import Kit

kit = Kit()
app = kit.app
tsumugi = Tsumugi(app)
REGIONS = {"eu", "us", "jp", "br", "in"}


def in_cents(euros, regions):
    return euros * 100


class Order(BaseModel):
    cents: Annotated[int, AfterValidator(partial(in_cents, regions=REGIONS))]
    region: Literal[tuple(REGIONS)]


@app.task
def charge(order: Order) -> Order:
    return order


@tsumugi.flow
def checkout(f: FlowBuilder[Order]):
    return f.node("charge", charge, input=lambda i, d: Args(i))


@app.task(name="bill")
def bill(price: Decimal, day: date, count: int):
    return repr((price, day, count))


def _opaque():
    kit.record(context().run_id)
    return object()


retried = tsumugi.performer(max_attempts=3, backoff=Backoff.fixed(0))
promising = retried(app.task(name="promising")(_opaque))
ignoring = retried(app.task(name="ignoring", ignore_result=True)(_opaque))


class Login(BaseModel):
    password: SecretStr


@app.task(pydantic=True, autoretry_for=(OSError,))
def log_in() -> Login:
    return Login(password="abc")
