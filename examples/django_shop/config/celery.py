import os

from celery import Celery

from celery_tsumugi import Tsumugi

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "config.settings")

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
tsumugi = Tsumugi(app)
