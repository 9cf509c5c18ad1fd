"""The flows that the pages and the API are tested on, and helpers to read the replies."""

import html
import re
from typing import Literal

from django.utils.html import strip_tags
from pydantic import BaseModel, Field, SecretStr

from celery_tsumugi import Args, Backoff, FlowBuilder, context

TOKEN = "a-token-that-is-long-enough"
RUNS = "/admin/django_tsumugi/run/"


class Address(BaseModel):
    city: str


class Order(BaseModel):
    customer: str
    parcels: int = Field(2, ge=0, le=200)
    speed: Literal["slow", "fast"] = "slow"
    gift: bool = False
    card: SecretStr = SecretStr("default-card")
    address: Address | None = None


class Shop:
    """Charges fail while `broken` is set, and so does the label of each tenth parcel."""

    def __init__(self, rig):
        self.rig, self.tsumugi, self.broken = rig, rig.tsumugi, True

        @rig.performer(max_attempts=2, backoff=Backoff.fixed(1), concurrency=3)
        def charge(customer, card):
            context().log(f"charging {customer}")
            context().heartbeat({"stage": "authorising"})
            if self.broken:
                raise ConnectionError(f"no answer for {customer}")
            return f"receipt for {customer}"

        @rig.performer
        def label(number):
            if number % 10 == 9 and self.broken:
                raise ValueError(f"no carrier for {number}")
            return number

        @rig.flow
        def checkout(f: FlowBuilder[Order]):
            labels = f.fan_out(
                "labels", label, over=lambda i, d: range(i.parcels), max_failures=None
            )
            paid = f.node("charge", charge, input=lambda i, d: Args(i.customer, i.card))
            return f.node("ship", rig.echo, after=[paid, labels], input=lambda i, d: Args(d[paid]))

        @rig.flow
        def approved(f):
            approval = f.wait_for_event("approval")
            return f.subflow("order", checkout, after=[approval], input=lambda i, d: d[approval])

        @rig.workflow
        def remind(i, step):
            step.do("look up", lambda: i)
            return step.wait_for_event("reply/1")

        self.checkout, self.approved, self.remind = checkout, approved, remind

    def settle(self):
        self.rig.pass_time(5)

    def failed(self, id="failed", **order):
        run = self.checkout.start({"customer": "Ann", **order}, id=id)
        self.settle()
        assert run.status().state == "FAILED"
        return run

    def waiting(self, id="waiting"):
        run = self.approved.start(id=id)
        self.settle()
        return run


def text_of(response, status=200):
    """What a reader sees, on one line."""
    assert response.status_code == status, response.content
    return " ".join(html.unescape(strip_tags(response.text.replace("<", " <"))).split())


def links_of(response):
    return [html.unescape(link) for link in re.findall(r'<a [^>]*href="([^"]*)"', response.text)]


def next_page(response):
    found = re.search(r'href="([^"]*)" rel="next"', response.text)
    return found and response.request["PATH_INFO"] + html.unescape(found[1])
