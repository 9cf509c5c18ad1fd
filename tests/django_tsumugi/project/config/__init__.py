"""A Django project on the django-db backend. The tests run it in processes of its own."""

from celery import Celery

from celery_tsumugi import Tsumugi

app = Celery("depot")
app.config_from_object("django.conf:settings", namespace="CELERY")
tsumugi = Tsumugi(app)
