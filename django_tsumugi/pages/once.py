"""Makes a posted form act once, however often it arrives and at whichever web process.

Each form that is shown gets a token. The first request with a given token and given values inserts
a row, and acts. Later ones find the row, and go where the first went. A run's id alone could not
do this, since a run with a short keep time may be gone before the second request comes.
"""

import json
import secrets
import time
from collections.abc import Callable
from datetime import timedelta

from django.contrib import messages
from django.core.signing import BadSignature, TimestampSigner
from django.db import DatabaseError, connections, router, transaction
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone
from django.utils.crypto import salted_hmac

from celery_tsumugi import ConfigurationError, InvalidStateError
from django_tsumugi.models import Submission

TOKEN = "_token"

_SALT = "django_tsumugi.pages.once"
_TOKEN_LIFE = timedelta(days=7)
# Longer than a token's, since the clocks of web processes differ.
_ROW_LIFE = _TOKEN_LIFE + timedelta(days=1)
_MAX_WAIT = timedelta(seconds=30)
_POLL = 0.05
# These differ when a form comes back after an outage.
_INCIDENTAL = "csrfmiddlewaretoken", "_retype"


def new_token() -> str:
    return TimestampSigner(salt=_SALT).sign(secrets.token_hex(16))


def key_of(request: HttpRequest) -> str:
    """Other values make another key, since a browser may bring an old form back to be changed."""
    posted = sorted(pair for pair in request.POST.lists() if pair[0] not in _INCIDENTAL)
    # Keyed, so that a run's id gives no hint of the secrets in its input.
    digest = salted_hmac(_SALT, json.dumps([request.path, posted]), algorithm="sha256")
    return digest.hexdigest()[:20]


def perform(request: HttpRequest, act: Callable[[], str]) -> str:
    """Calls ``act`` once, and returns its address. If it raises, the form may be posted again."""
    _check_token(request)
    key = key_of(request)
    # Not on a replica, which may not have the row yet.
    rows = Submission.objects.using(router.db_for_write(Submission))
    if led_to := _claim(rows, key):
        messages.warning(request, "This form had already been submitted. It was not applied again.")
        return led_to
    try:
        led_to = act()
    except Exception:
        rows.filter(key=key).delete()
        raise
    rows.filter(key=key).update(led_to=led_to)
    return led_to


def _check_token(request: HttpRequest) -> None:
    try:
        TimestampSigner(salt=_SALT).unsign(request.POST.get(TOKEN, ""), _TOKEN_LIFE)
    except BadSignature:
        raise InvalidStateError(
            "the form was out of date, so nothing was done. Check that you have not done this "
            "already, and then submit it again."
        ) from None


def _claim(rows: QuerySet[Submission], key: str) -> str | None:
    """None if this request is to act; otherwise the address that an earlier one led to."""
    _delete_old(rows)
    while True:
        row, is_first = rows.get_or_create(key=key)
        if is_first or row.led_to:
            return row.led_to or None
        if timezone.now() - row.received_at > _MAX_WAIT:
            raise InvalidStateError(
                "this form had already been submitted, and that request has not ended. It may or "
                "may not have taken effect, so look before you submit it again."
            )
        time.sleep(_POLL)


def _delete_old(rows: QuerySet[Submission]) -> None:
    try:
        with transaction.atomic(rows.db):
            rows.filter(received_at__lt=timezone.now() - _ROW_LIFE).delete()
    except DatabaseError:
        if (table := Submission._meta.db_table) in connections[rows.db].introspection.table_names():
            raise
        raise ConfigurationError(f"the table {table} is missing; run `manage.py migrate`") from None
