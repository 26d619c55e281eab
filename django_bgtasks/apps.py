"""Registers the app with Django."""

from importlib import import_module

from django.apps import AppConfig
from django.db.models.signals import post_migrate
from django.utils.translation import gettext_lazy as _

from django_bgtasks import registry
from django_bgtasks.db import sqlite_modes
from django_bgtasks.worker import celery_hooks


class BgtasksConfig(AppConfig):
    name = "django_bgtasks"
    label = "django_bgtasks"
    verbose_name = _("Background tasks")
    default_auto_field = "django.db.models.BigAutoField"

    def import_models(self) -> None:
        super().import_models()
        import_module("django_bgtasks.models.celery")
        # This is the last step that comes before every app's `ready()`, whatever their order.
        import_module("django_bgtasks.models.caching").exclude(self.label)
        celery_hooks.install_if_used()

    def ready(self) -> None:
        # Importing it registers the checks. It imports the models, so it has to wait until now.
        import_module("django_bgtasks.checks")
        sqlite_modes.install()
        celery_hooks.install_if_used()
        registry.finders.add(celery_hooks.find_tasks)
        post_migrate.connect(_install_routines, sender=self)
        # Importing it lets `enqueue` run tasks, for BGTASKS["EAGER"].
        import_module("django_bgtasks.testing")


def _install_routines(using: str, **kwargs: object) -> None:
    from django_bgtasks.store.install import install  # It needs the models to be loaded.

    install(using)
