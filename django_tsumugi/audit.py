"""Records who did what, for the pages and the REST API alike.

The admin's own log needs a user, which a token is not, and cannot tell two runs of one id apart.
So every action gets a row of ours, and a user's gets an entry there too, for "Recent actions".
Neither ever holds an input or the value of an event, which may be secret.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.apps import apps
from django.db import DatabaseError, router, transaction
from django.db.models import Model
from django.http import HttpRequest

from celery_tsumugi import Run, RunStatus, TsumugiError
from celery_tsumugi.plain import plain_text, shortened
from django_tsumugi import models
from django_tsumugi.web import logger

_SHOWN = 20
# The admin's flags.
ADDITION, CHANGE, DELETION = 1, 2, 3


def who(request: HttpRequest) -> str:
    """A user's name, or for a token what `rest.auth` has called it."""
    return _token(request) or str(request.user.get_username())


def record_run(request: HttpRequest, run: Run[Any], what: str, flag: int = CHANGE) -> None:
    created_at = None
    # A run with a short keep time may be gone already.
    with suppress(TsumugiError):
        created_at = run.status(detail="none").created_at
    record(request, models.Run, run.id, what, flag, created_at)


def record(
    request: HttpRequest,
    model: type[Model],
    subject: str,
    what: str,
    flag: int = CHANGE,
    run_created_at: datetime | None = None,
) -> None:
    """It does not raise, since the action has been taken and its caller must be told so."""
    name, subject, what = who(request), _storable(subject), _storable(what)
    logger.info("%s: %s, by %s", what, subject, name)
    try:
        with transaction.atomic(router.db_for_write(models.Action)):
            models.Action.objects.create(
                who=name,
                kind=str(model._meta.model_name),
                subject=shortened(subject, models.MAX_SUBJECT),
                run_mark=_mark(run_created_at),
                what=what,
            )
            if not _token(request) and apps.is_installed("django.contrib.admin"):
                _tell_the_admin(request, model, subject, what, flag)
    except DatabaseError:
        logger.exception(
            "Not recorded (run `manage.py migrate`?): %s: %s, by %s", what, subject, name
        )


def actions_on(run: RunStatus) -> Sequence[models.Action]:
    """The latest, newest first. Those on an earlier run of its id are left out."""
    subject = shortened(_storable(run.id), models.MAX_SUBJECT)
    rows = models.Action.objects.filter(subject=subject, run_mark=_mark(run.created_at))
    return list(rows.order_by("-pk")[:_SHOWN])


def _token(request: HttpRequest) -> str | None:
    name = getattr(request, "auth", None)
    return name if isinstance(name, str) else None


def _mark(created_at: datetime | None) -> str:
    return created_at.isoformat() if created_at else ""


def _storable(text: str) -> str:
    return plain_text(text).replace("\0", "\\0")


def _tell_the_admin(
    request: HttpRequest, model: type[Model], subject: str, what: str, flag: int
) -> None:
    content_types: Any = apps.get_model("contenttypes", "ContentType").objects
    apps.get_model("admin", "LogEntry").objects.create(
        user_id=request.user.pk,
        content_type=content_types.get_for_model(model),
        object_id=subject,
        object_repr=subject[:200],
        action_flag=flag,
        change_message=what,
    )
