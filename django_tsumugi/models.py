"""The models. Those with no table give the admin its menu entries, permissions and log types."""

from typing import Any

from django.db import models


class NoRows(models.Manager[Any]):
    """Keeps ``dumpdata`` and the like from looking for a table."""

    def get_queryset(self) -> models.QuerySet[Any]:
        return super().get_queryset().none()


class Tableless(models.Model):
    id = models.TextField(primary_key=True)
    objects = NoRows()

    class Meta:
        abstract = True
        managed = False
        base_manager_name = "objects"
        default_permissions: tuple[str, ...] = ()


class Run(Tableless):
    class Meta(Tableless.Meta):
        default_permissions = ("view", "add", "change")


class Flow(Tableless):
    pass


class Schedule(Tableless):
    pass


class Limit(Tableless):
    pass


class Overview(Tableless):
    class Meta(Tableless.Meta):
        verbose_name_plural = "overview"


class Action(Tableless):
    pass


class Submission(models.Model):
    """A form that was posted. `pages.once` keeps it, so that posting it again does nothing."""

    key = models.CharField(max_length=64, primary_key=True)
    received_at = models.DateTimeField(auto_now_add=True, db_index=True)
    # The address that the user was sent on to. It is empty while the action is under way.
    led_to = models.TextField(default="")

    class Meta:
        default_permissions = ()
