"""The admin pages with no Django project: on loopback, for whoever has the printed address."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import django
from django.conf import ENVIRONMENT_VARIABLE, settings
from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.core.handlers.wsgi import WSGIHandler
from django.core.management import call_command
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler

from celery_tsumugi import ConfigurationError, Tsumugi

_HOST = "127.0.0.1"


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        """The first request's line holds the token, and open pages poll."""


def serve(tsumugi: Tsumugi, port: int, announce: Callable[[str], object]) -> None:
    """Serves until interrupted. ``announce`` gets the address to open; port 0 takes a free one."""
    if settings.configured or os.environ.get(ENVIRONMENT_VARIABLE):
        raise ConfigurationError(
            "this app belongs to a Django project; add 'django_tsumugi' to its INSTALLED_APPS "
            "and use its own admin"
        )
    tsumugi.check()
    with (
        TemporaryDirectory(prefix="tsumugi-dashboard-") as folder,
        ThreadedWSGIServer((_HOST, port), _QuietHandler) as server,
    ):
        token = secrets.token_urlsafe()
        _configure(tsumugi, Path(folder), token, server.server_port)
        call_command("migrate", verbosity=0, skip_checks=True)
        server.set_app(StaticFilesHandler(WSGIHandler()))
        announce(f"http://{_HOST}:{server.server_port}/?token={token}")
        server.serve_forever()


def _configure(tsumugi: Tsumugi, folder: Path, token: str, port: int) -> None:
    contrib = ("admin.apps.SimpleAdminConfig", "auth", "contenttypes", "sessions", "messages")
    processors = [
        "django.template.context_processors.request",
        "django.contrib.auth.context_processors.auth",
        "django.contrib.messages.context_processors.messages",
    ]
    settings.configure(
        TSUMUGI_APP=tsumugi,
        DASHBOARD_TOKEN=token,
        SECRET_KEY=secrets.token_urlsafe(),
        ALLOWED_HOSTS=[_HOST, "localhost"],
        # Browsers share cookies between the ports of a host.
        SESSION_COOKIE_NAME=f"tsumugi_session_{port}",
        CSRF_COOKIE_NAME=f"tsumugi_csrf_{port}",
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": folder / "db"}},
        INSTALLED_APPS=[*(f"django.contrib.{name}" for name in contrib), "django_tsumugi"],
        MIDDLEWARE=[
            "django.middleware.security.SecurityMiddleware",
            "django.middleware.common.CommonMiddleware",
            "django.middleware.clickjacking.XFrameOptionsMiddleware",
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
            "django.contrib.messages.middleware.MessageMiddleware",
            "django_tsumugi.dashboard.site.token_gate",
        ],
        ROOT_URLCONF="django_tsumugi.dashboard.site",
        STATIC_URL="/static/",
        TEMPLATES=[
            {
                "BACKEND": "django.template.backends.django.DjangoTemplates",
                "APP_DIRS": True,
                "OPTIONS": {"context_processors": processors},
            }
        ],
        TIME_ZONE="UTC",
        # Django's default would swallow tracebacks.
        LOGGING_CONFIG=None,
    )
    django.setup()
