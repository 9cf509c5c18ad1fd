"""Stand-ins for a shop's work. Some fail on purpose, to give the admin something to show."""

import time

from pydantic import SecretStr

from celery_tsumugi import Backoff, context
from config.celery import tsumugi


@tsumugi.performer
def reserve_stock(parcels: int) -> list[str]:
    time.sleep(0.3)
    return [f"parcel-{number}" for number in range(1, parcels + 1)]


@tsumugi.performer(max_attempts=2, backoff=Backoff.fixed(0.5), concurrency=2)
def charge_card(card: SecretStr, flaky: bool) -> str:
    context().log("Calling the payment gateway")
    time.sleep(0.3)
    # Both attempts fail, and the first one after a resume succeeds.
    if flaky and context().attempt <= 2:
        raise ConnectionError("the payment gateway answered 502 Bad Gateway")
    return f"receipt-{context().idempotency_key[:8]}"


@tsumugi.performer
def print_label(parcel: str) -> str:
    time.sleep(0.05)
    if parcel.endswith("7"):
        raise ValueError(f"no carrier takes {parcel}")
    return f"{parcel}.pdf"


@tsumugi.performer
def notify(text: str) -> str:
    context().log(text)
    return text
