"""For a demonstration on loopback. The database and the broker are SQLite files."""

import os
from pathlib import Path

import django

BASE_DIR = Path(__file__).resolve().parent.parent
DATA_DIR = Path(os.environ.get("SHOP_DATA", BASE_DIR))

DEBUG = True
SECRET_KEY = "django-insecure-only-for-this-example"
ROOT_URLCONF = "config.urls"
STATIC_URL = "static/"
TIME_ZONE = "UTC"

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "django_celery_results",
    "django_tsumugi",
    "shop",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": DATA_DIR / "shop.sqlite",
        "OPTIONS": {"timeout": 20},
    }
}
if django.VERSION >= (5, 1):
    # Workers write to this file too, and a transaction that has read cannot wait for them.
    DATABASES["default"]["OPTIONS"]["transaction_mode"] = "IMMEDIATE"

CELERY_BROKER_URL = f"sqla+sqlite:///{DATA_DIR / 'broker.sqlite'}"
CELERY_RESULT_BACKEND = "django-db"
CELERY_TSUMUGI_LEASE = 10
TSUMUGI_API_TOKENS = os.environ.get("SHOP_API_TOKENS", "").split()
