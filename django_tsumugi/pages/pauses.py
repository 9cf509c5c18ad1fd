"""Tells whether a pause is still as a page showed it."""

from django.contrib.admin.models import LogEntry
from django.contrib.contenttypes.models import ContentType
from django.db.models import Max

from celery_tsumugi import InvalidStateError
from django_tsumugi import models
from django_tsumugi.conf import get_tsumugi


class ChangedError(InvalidStateError):
    pass


def revisions() -> dict[str, str]:
    """The last entry in the admin's log, for each name that has one."""
    entries = LogEntry.objects.filter(content_type=ContentType.objects.get_for_model(models.Limit))
    latest = entries.order_by().values_list("object_id").annotate(Max("pk"))
    return {str(name): str(pk) for name, pk in latest}


def revision(name: str) -> str:
    return revisions().get(name, "0")


def check(name: str, seen: str, *, pausing: bool) -> None:
    is_paused = name in get_tsumugi().paused()
    if is_paused == pausing or seen != revision(name):
        raise ChangedError(
            f"the pause of {name!r} has changed since you saw it, so nothing was done. "
            f"It is now {'paused' if is_paused else 'active'}."
        )
