"""How the pages show states, times and values. Stored text always goes through a mask."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

from django import template
from django.utils import timezone
from django.utils.html import format_html, format_html_join, strip_tags

from celery_tsumugi import ActionStatus, AttemptStatus, Kind, NodeState, NodeStatus, RunStatus
from celery_tsumugi.plain import (
    COUNTS_NOTE,
    largest_units,
    plain,
    plain_text,
    seconds_between,
    seconds_taken,
    shortened,
    tone_of,
)

register = template.Library()
register.filter("tone", tone_of)

_MAX_VALUE = 20_000
_MAX_SUMMARY = 300
_NOUNS = {Kind.CHAIN: ("step", "steps"), Kind.GROUP: ("member", "members")}
# A name in quotes is the user's text, and is matched only to be passed over.
_TIME_OF_A_WAIT = re.compile(
    r"""(?<!\w)(['"])(?:\\.|[^\\])*?\1|(?P<time>\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) UTC"""
)
_DEEDS = {
    "start": "Started",
    "cancel": "Cancelled",
    "resume": "Resumed",
    "delete": "Deleted",
    "send": "Sent",
    "post": "Posted",
    "pause": "Paused",
    "unpause": "Unpaused",
    "backfill": "Backfilled",
    "run_schedule": "Started",
    "upsert_schedule": "Set the schedule",
    "remove_schedule": "Deleted the schedule",
    "pause_schedule": "Paused the schedule",
    "unpause_schedule": "Unpaused the schedule",
    "move_broker": "Moved to another broker",
}
_FINISHED = (
    NodeState.COMPLETED,
    NodeState.SKIPPED,
    NodeState.FAILED,
    NodeState.STALLED,
    NodeState.CANCELLED,
)


@register.simple_tag(takes_context=True)
def nonce_attribute(context: template.Context) -> str:
    """Stands in for ``{% csp_nonce_attr %}``, which came with Django 6.1."""
    nonce = context.get("csp_nonce")
    # Django's lazy nonce is false until it has been read.
    return "" if nonce is None else format_html('nonce="{}"', nonce)


@register.simple_tag(takes_context=True)
def query_with(context: template.RequestContext, **changes: str | None) -> str:
    """Stands in for ``{% querystring %}``, which came with Django 5.1. None removes a parameter."""
    parameters = dict(context.request.GET.lists()) | {n: [v] for n, v in changes.items()}
    query = urlencode([(name, v) for name, values in parameters.items() for v in values if v])
    return query and f"?{query}"


@register.filter
def masked(text: str | None) -> str:
    return plain_text(text or "")


@register.filter
def summary(error: str | None) -> str:
    """An error without its traceback."""
    return shortened(masked(error).partition("\n")[0], _MAX_SUMMARY)


@register.filter
def traceback(error: str | None) -> str:
    """What `summary` leaves out."""
    text = masked(error)
    return text.removeprefix(summary(error)).strip("\n")


@register.filter
def pretty(value: object) -> str:
    text = json.dumps(plain(value), indent=2, ensure_ascii=False)
    if len(text) > _MAX_VALUE:
        return f"{text[:_MAX_VALUE]}\n… and {len(text) - _MAX_VALUE:,} more characters"
    return text


@register.filter
def pairs(tags: Mapping[str, str]) -> list[tuple[str, str]]:
    """In a template, ``tags.items`` would give a tag that is called so."""
    return list(tags.items())


@register.filter
def number(count: int) -> str:
    return f"{count:,}"


@register.filter
def children(node: NodeStatus) -> str:
    one, many = _NOUNS.get(node.kind, ("child", "children"))
    return f"{node.children:,} {one if node.children == 1 else many}"


@register.filter
def moment(at: datetime | None, zone: str | None = None) -> str:
    """In Django's current zone, unless another is given. Either way it is named."""
    if at is None:
        return "-"
    local = timezone.localtime(at, ZoneInfo(zone) if zone else None)
    return format_html(
        '<time datetime="{}" title="{}">{} <span class="zone">{}</span></time>',
        local.isoformat(),
        local.tzinfo,
        f"{local:%Y-%m-%d %H:%M:%S}",
        _zone_of(local),
    )


def _zone_of(local: datetime) -> str:
    """Many zones have only their offset for a name."""
    name = local.tzname() or ""
    return name if name[:1].isalpha() else f"UTC{name}"


@register.filter
def moment_text(at: datetime) -> str:
    return strip_tags(moment(at))


@register.filter
def wait(waiting_for: str) -> str:
    """The library words a wait with its times in UTC. A page shows them in its own zone."""

    def in_our_zone(found: re.Match[str]) -> str:
        with suppress(ValueError, OverflowError):
            if found["time"]:
                return moment_text(datetime.fromisoformat(found["time"]).replace(tzinfo=UTC))
        return found[0]

    return _TIME_OF_A_WAIT.sub(in_our_zone, masked(waiting_for))


@register.filter
def duration(status: Any) -> str:
    """How long a run, a node or an attempt took, or has so far. Waiting for a resume is no work."""
    if status.started_at is None:
        return "-"
    if isinstance(status, AttemptStatus):
        seconds = seconds_between(status.started_at, status.finished_at)
    else:
        seconds = seconds_taken(status) or 0
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    return " ".join(map(str, largest_units(seconds)))


@register.filter
def deed(action: ActionStatus) -> str:
    """Such as "Resumed (from node: charge)"."""
    details = {**action.details.get("filters", {}), **action.details}
    said = [
        name.replace("_", " ") + ("" if value is True else f": {_inline(value)}")
        for name, value in plain(details).items()
        if name != "filters"
    ]
    return _DEEDS.get(action.name, action.name) + (f" ({', '.join(said)})" if said else "")


def _inline(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@register.filter
def badge(status: RunStatus | NodeStatus) -> str:
    return format_html('<span class="badge tone-{}">{}</span>', tone_of(status), status.state.value)


@register.simple_tag
def counts_note() -> str:
    return format_html('<div class="why">{}</div>', COUNTS_NOTE)


@register.filter
def progress(run: RunStatus) -> str:
    """A bar with a segment for each state, and how many nodes have finished."""
    total = sum(run.counts.values())
    states = [s for s in dict.fromkeys((*_FINISHED, *reversed(NodeState))) if run.counts.get(s)]
    segments, start = [], 0.0
    for state in states:
        share = 100 * run.counts[state] / total
        segments.append((state.lower(), f"{start:.2f}", f"{share:.2f}"))
        start += share
    return format_html(
        '<span class="progress" title="{}"><svg aria-hidden="true">{}</svg> {}/{}</span>',
        ", ".join(f"{run.counts[state]:,} {state.lower()}" for state in states),
        format_html_join("", '<rect class="tone-{}" x="{}%" width="{}%" height="100%"/>', segments),
        number(sum(run.counts.get(state, 0) for state in _FINISHED)),
        number(total),
    )
