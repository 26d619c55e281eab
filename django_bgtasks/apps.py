from django.apps import AppConfig
from django.utils.translation import gettext_lazy as _


class BgtasksConfig(AppConfig):
    name = "django_bgtasks"
    label = "django_bgtasks"
    verbose_name = _("Background tasks")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from django_bgtasks.db import sqlite_modes

        sqlite_modes.install()
