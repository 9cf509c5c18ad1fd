import json
import os

SECRET_KEY = "test"
INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django_celery_results",
    "django_tsumugi",
    "depot",
]
DATABASES = {"default": json.loads(os.environ["DEPOT_DATABASE"])}

CELERY_BROKER_URL = os.environ.get("DEPOT_BROKER", "memory://")
CELERY_RESULT_BACKEND = "django-db"
CELERY_TSUMUGI_NAMESPACE = "depot"
TSUMUGI_API_TOKENS = ["a-token-that-is-long-enough"]
