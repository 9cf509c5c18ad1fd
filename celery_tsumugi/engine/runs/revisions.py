"""A run's revision, by which a caller acts only on the run that it has seen.

It changes when the run is resumed or cancelled, and when it ends. A later run of the same id has
revisions of its own. The progress of nodes does not change it, or a busy run could never be
cancelled. It is made from the run's record, which every commit guards on, so a check is atomic
with the rest of the rule.
"""

from celery_tsumugi.codec.digests import digest
from celery_tsumugi.errors import RunChangedError
from celery_tsumugi.model.records import RunRecord


def revision(run: RunRecord) -> str:
    return "-".join(part for part, _ in _parts(run))


def check(run: RunRecord, seen: str) -> None:
    if seen == revision(run):
        return
    parts, given = _parts(run), seen.split("-")
    cause = f"has no revision {seen[:50]!r}"
    if len(given) == len(parts):
        cause = next(why for (part, why), was in zip(parts, given, strict=True) if part != was)
    raise RunChangedError(
        f"run {run.id!r} {cause}, so nothing was done. It is now {run.state}; "
        "look at it again before you repeat this."
    )


def _parts(run: RunRecord) -> list[tuple[str, str]]:
    """Each comes with what a difference in it means, if those before it are the same."""
    return [
        (digest(run.nonce)[:12], "is a new run, started after the one that you saw was deleted"),
        (str(run.epoch), "has been resumed since you saw it"),
        (digest(run.request or "")[:8], "has been cancelled since you saw it"),
        (str(int(run.finished)), "has ended since you saw it"),
    ]
