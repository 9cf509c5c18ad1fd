"""The flows that the pages and the API are tested on, and helpers to read the replies."""

import html
import re
from typing import Literal

from django.utils.html import strip_tags
from pydantic import BaseModel, Field, SecretStr

from celery_tsumugi import Args, Backoff, FlowBuilder, context

TOKEN = "a-token-that-is-long-enough"
ADMIN = "/admin/django_tsumugi/"
RUNS = f"{ADMIN}run/"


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


def listed(response):
    return re.findall(r'name="run" value="([^"]*)"', response.text)


def next_page(response):
    found = re.search(r'href="([^"]*)" rel="next"', response.text)
    return found and response.request["PATH_INFO"] + html.unescape(found[1])


def hidden_of(response):
    """The hidden fields that a browser would post from this page."""
    assert response.status_code == 200, response.content
    fields = {}
    for pair in re.findall(r'<input type="hidden" name="([^"]*)" value="([^"]*)"', response.text):
        name, value = map(html.unescape, pair)
        fields.setdefault(name, []).append(value)
    fields.pop("csrfmiddlewaretoken", None)
    return fields


class Tab:
    """An open form, which can be submitted at any later time."""

    def __init__(self, client, url, page=None):
        self.client, self.url = client, url
        self.page = page or client.get(url)

    def submit(self, fields=(), **options):
        return self.client.post(self.url, hidden_of(self.page) | dict(fields), **options)

    def refused(self, fields):
        """The form that comes back."""
        return Tab(self.client, self.url, self.submit(fields))


def submit(client, url, fields=(), **options):
    return Tab(client, url).submit(fields, **options)


def bulk_tab(client, action, run_ids, query=""):
    """The page that asks before a bulk action."""
    listed = Tab(client, f"{RUNS}bulk/{query}", client.get(RUNS))
    return listed.refused({"action": action, "run": run_ids})


def errors_of(page):
    return dict(re.findall(r'id="id_([\w.]+)_error"><li>(.*?)</li>', page.text))
