"""A workflow with a payment, an approval and clean-up: ``python -m examples.order``.

Of three orders, one is approved, one is declined, and one is cancelled while it waits.
"""

import time
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

from celery import Celery
from pydantic import BaseModel

from celery_tsumugi import EventTimeoutError, Run, RunCancelledError, Step, Tsumugi, context
from examples.local import local_worker

app = Celery("examples.order")
tsumugi = Tsumugi(app)


class Order(BaseModel):
    item: str
    total: Decimal


# These write to the node's log where real ones would call a warehouse or a payment provider.


def reserve(item: str) -> None:
    context().log(f"reserved the {item}")


def release(item: str) -> None:
    context().log(f"released the {item}")


def charge(total: Decimal) -> str:
    """Pass the key to the provider, so that a step which is run again charges nothing more."""
    context().log(f"charged {total}")
    return f"payment-{context().idempotency_key}"


def refund(payment: str, total: Decimal) -> None:
    context().log(f"refunded {total}")


@app.task
def ship(item: str) -> str:
    return f"shipped the {item}"


@tsumugi.workflow(max_attempts=3)
def fulfil(order: Order, step: Step) -> str:
    step.do("reserve", reserve, order.item)
    step.on_abort("undo reserve", release, order.item)
    payment = step.do("charge", charge, order.total)
    step.on_abort("undo charge", refund, payment, order.total)

    try:
        approved = step.wait_for_event("approval", timeout=timedelta(days=2))
    except EventTimeoutError:
        approved = False
    if not approved:
        step.do("refund", refund, payment, order.total)
        step.do("release", release, order.item)
        return "declined"

    # A Celery task runs as a child node, on its own queue.
    return step.do("ship", ship, order.item)


def wait_until_approval_is_due(run: Run[str]) -> None:
    give_up = time.monotonic() + 60
    while all(step.name != "approval" for step in run.node("main").steps):
        if time.monotonic() > give_up:
            raise TimeoutError(f"{run.id} has not asked for approval")
        time.sleep(0.05)


def main() -> None:
    with local_worker(tsumugi):
        approved, declined, cancelled = runs = [
            fulfil.start(Order(item=item, total=Decimal("49.90")), id=item)
            for item in ("lamp", "desk", "chair")
        ]
        # An event may come before the workflow asks for it.
        approved.send("approval", True)
        declined.send("approval", False)
        wait_until_approval_is_due(cancelled)
        cancelled.cancel()

        for run in runs:
            with suppress(RunCancelledError):
                run.wait(timeout=60)
            status = run.status()
            events = [*run.node("main").logs, *filter(None, [status.result])]
            print(f"{run.id}: {status.state}: {', '.join(events)}")


if __name__ == "__main__":
    main()
