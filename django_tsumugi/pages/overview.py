"""The first page, which answers "is anything wrong?", and the page of the actions taken."""

from typing import NamedTuple
from urllib.parse import urlencode

from django.http import HttpRequest

from celery_tsumugi import Finding
from django_tsumugi.conf import get_tsumugi
from django_tsumugi.pages.base import Page, link

_ACTIONS = 200
# Their messages end in a command, for which the page has a link.
_MENDED_HERE = "paused", "paused schedule"


class Trouble(NamedTuple):
    tone: str
    text: str
    url: str | None


def overview(request: HttpRequest) -> Page:
    tsumugi = get_tsumugi()
    flows = tsumugi.summary()
    # A broker that does not answer would hold the page up.
    findings = [f for f in tsumugi.findings(broker=False, waits=False) if f.level != "ok"]
    advice = [f for f in findings if _is_advice(f)]
    troubles = sorted((f for f in findings if f not in advice), key=lambda f: f.level != "problem")
    return Page(
        "overview",
        "Overview",
        flows=sorted(flows, key=lambda flow: not flow.failed),
        failed=sum(flow.failed for flow in flows),
        troubles=[_trouble(request, finding) for finding in troubles],
        advice=advice,
        updates_every=10,
    )


def _is_advice(finding: Finding) -> bool:
    """A limit that is in full use is doing its job."""
    is_of_set_up = finding.topic in ("store", "flows") or finding.kind == "limit"
    return is_of_set_up and finding.level != "problem"


def _trouble(request: HttpRequest, finding: Finding) -> Trouble:
    tone = {"problem": "failed", "warning": "partial"}.get(finding.level, "waiting")
    text = finding.message.partition(";")[0] if finding.kind in _MENDED_HERE else finding.message
    if finding.topic in ("workers", "store"):
        text = f"{finding.topic.capitalize()}: {text}"
    return Trouble(tone, text.replace("`", ""), _address(request, finding))


def _address(request: HttpRequest, finding: Finding) -> str | None:
    if finding.run_id and finding.node_id:
        return link(request, "run_node", finding.run_id, finding.node_id)
    if finding.run_id:
        return link(request, "run_detail", finding.run_id)
    if finding.topic == "stalled":
        return f"{link(request, 'run_changelist')}?{urlencode({'state': 'stalled'})}"
    if finding.kind == "paused schedule":
        return link(request, "schedule_changelist")
    return None if finding.topic == "store" else link(request, "limit_changelist")


def actions(request: HttpRequest) -> Page:
    return Page("actions", "Actions", actions=get_tsumugi().actions(_ACTIONS), updates_every=5)
