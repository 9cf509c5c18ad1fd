"""System checks. They run before most management commands, so they touch no network."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core import checks

from celery_tsumugi import ConfigurationError, Tsumugi
from django_tsumugi.conf import api_tokens, get_tsumugi

_OURS = ("TSUMUGI_APP", "TSUMUGI_API_TOKENS")
_SHORTEST_TOKEN = 20


def check_setup(**_: Any) -> list[checks.CheckMessage]:
    found = [*_check_tokens(), *_check_names()]
    try:
        return [*found, *_check_app(get_tsumugi())]
    except ConfigurationError as error:
        return [*found, checks.Error(str(error), id="tsumugi.E001")]


def _check_app(tsumugi: Tsumugi) -> Iterator[checks.CheckMessage]:
    try:
        tsumugi.check()
    except ConfigurationError as error:
        yield checks.Error(str(error), id="tsumugi.E002")
    conf = tsumugi.app.conf
    if conf.result_backend == "django-db" and not apps.is_installed("django_celery_results"):
        yield checks.Error(
            "the result backend is django-db, but its app is not installed",
            hint="Add 'django_celery_results' to INSTALLED_APPS.",
            id="tsumugi.E003",
        )
    for name in dir(settings):
        read_as = name.removeprefix("CELERY_").lower()
        if name.startswith("CELERY_TSUMUGI_") and read_as not in conf:
            yield checks.Error(
                f"the Celery app does not read {name}",
                hint="Call app.config_from_object('django.conf:settings', namespace='CELERY').",
                id="tsumugi.E004",
            )


def _check_names() -> Iterator[checks.CheckMessage]:
    for name in dir(settings):
        if name.startswith("TSUMUGI_") and name not in _OURS:
            yield checks.Warning(
                f"{name} has no effect",
                hint=f"This app reads {' and '.join(_OURS)}; the rest begin with CELERY_TSUMUGI_.",
                id="tsumugi.W001",
            )


def _check_tokens() -> Iterator[checks.CheckMessage]:
    try:
        tokens = api_tokens()
    except ConfigurationError as error:
        yield checks.Error(str(error), id="tsumugi.E005")
        return
    if any(len(token) < _SHORTEST_TOKEN for token in tokens.values()):
        yield checks.Warning(
            f"a token in TSUMUGI_API_TOKENS has fewer than {_SHORTEST_TOKEN} characters",
            hint="Make one with secrets.token_urlsafe().",
            id="tsumugi.W002",
        )
