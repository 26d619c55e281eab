"""Provides `Backend`, which runs the tasks of Django's own `@task` on this queue."""

import django
from django.core.exceptions import ImproperlyConfigured

if django.VERSION < (6,):
    raise ImproperlyConfigured(
        f"django_bgtasks.backend needs Django 6.0 or later, and this is {django.get_version()}. "
        "Upgrade Django, or declare your tasks with django_bgtasks.background_task."
    )

from django_bgtasks.backend.contract import Backend

__all__ = ["Backend"]
