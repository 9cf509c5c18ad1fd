from django.contrib.auth.models import Group
from django.db import transaction

from celery_tsumugi import context
from config import tsumugi


@tsumugi.performer
def rename(name):
    with transaction.atomic():
        context().log(name)
        return Group.objects.filter(name=name).update(name=name.upper())


@tsumugi.flow
def renames(f):
    return f.fan_out("each", rename, over=lambda i, d: i, collect=True, max_failures=0)
