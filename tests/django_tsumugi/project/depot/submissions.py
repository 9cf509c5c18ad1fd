"""Posts forms from several connections at once, to the database that the settings name."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.contrib.messages.storage.cookie import CookieStorage
from django.core.management import call_command
from django.db import connection
from django.test import RequestFactory
from django.utils import timezone

from celery_tsumugi import ConfigurationError
from django_tsumugi.models import Submission
from django_tsumugi.pages import once

acts = []


def post(token, fails=0):
    """The action raises the first ``fails`` times."""

    def act():
        acts.append(token)
        # So that the others arrive while it is under way.
        time.sleep(0.1)
        if acts.count(token) <= fails:
            raise KeyError
        return f"/runs/{acts.count(token)}/"

    request = RequestFactory().post("/start/", {once.TOKEN: token})
    request._messages = CookieStorage(request)
    try:
        return once.perform(request, act)
    except KeyError:
        return "failed"
    finally:
        connection.close()


with pytest.raises(ConfigurationError, match="migrate"):
    post(once.new_token())
call_command("migrate", "django_tsumugi", verbosity=0)

with ThreadPoolExecutor(6) as pool:
    assert list(pool.map(post, [once.new_token()] * 6)) == ["/runs/1/"] * 6
    replies = pool.map(post, [once.new_token()] * 6, [1] * 6)
    assert sorted(replies) == ["/runs/2/"] * 5 + ["failed"]
    Submission.objects.update(received_at=timezone.now() - timedelta(days=9))
    assert list(pool.map(post, [once.new_token() for _ in range(6)])) == ["/runs/1/"] * 6
assert (len(acts), Submission.objects.count()) == (9, 6)
