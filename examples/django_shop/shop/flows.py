"""Web processes and workers both import this, because `shop` is an installed app."""

from datetime import timedelta

from pydantic import BaseModel, Field, SecretStr

from celery_tsumugi import Args, FlowBuilder, Step
from config.celery import tsumugi
from shop.tasks import charge_card, notify, print_label, reserve_stock


class Order(BaseModel):
    customer: str
    parcels: int = Field(3, ge=1, le=1000)
    card: SecretStr = SecretStr("4242 4242 4242 4242")
    flaky_gateway: bool = Field(False, description="Makes the charge fail until you resume it.")


@tsumugi.flow(tags=lambda order: {"customer": order.customer})
def checkout(f: FlowBuilder[Order]):
    stock = f.node("reserve", reserve_stock, input=Args(f.input.parcels))
    charge = f.node(
        "charge", charge_card, after=[stock], input=Args(f.input.card, f.input.flaky_gateway)
    )
    # The parcels that have a label are shipped, even if others have none.
    labels = f.fan_out("labels", print_label, over=stock.result, max_failures=None)
    f.node(
        "alert",
        notify,
        after=[charge],
        trigger="failure",
        input=lambda i, d: Args(f"Could not charge {i.customer}"),
    )
    return f.node(
        "ship",
        notify,
        after=[charge, labels],
        input=lambda i, d: Args(f"{d[labels].succeeded} parcels are on their way to {i.customer}"),
    )


@tsumugi.flow
def wholesale(f: FlowBuilder[Order]):
    approval = f.wait_for_event("approval", timeout=timedelta(days=1))
    return f.subflow("order", checkout, after=[approval], input=f.input)


@tsumugi.workflow
def follow_up(customer: str, step: Step) -> str:
    step.do("thank", str.format, "Thank you, {}", customer)
    step.wait("let it arrive", timedelta(minutes=2))
    return step.do("ask", str.format, "How was it, {}?", customer)
