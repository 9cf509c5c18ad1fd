from django.apps import AppConfig
from django.core import checks
from django.utils.module_loading import autodiscover_modules

from django_tsumugi.checks import check_setup


class TsumugiConfig(AppConfig):
    name = "django_tsumugi"
    verbose_name = "Tsumugi"

    def ready(self) -> None:
        checks.register(check_setup, "tsumugi")
        # Celery sets Django up in its workers, so this reaches them too.
        autodiscover_modules("flows")
