"""Imports Django's tasks framework: `django.tasks`, or before Django 6 its backport.

On Django 6, the backport's `@task` asks the backend for a task class, and so makes Django's tasks.
"""

from typing import TYPE_CHECKING

import django
from django.core.exceptions import ImproperlyConfigured

if TYPE_CHECKING or django.VERSION >= (6,):
    from django.tasks import signals, task_backends
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.base import Task, TaskContext, TaskError, TaskResult, TaskResultStatus
    from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
    from django.utils.json import normalize_json

    LOGGER_NAME = "django.tasks"
else:
    _NEEDS_BACKPORT = (
        f"On Django {django.get_version()}, django_bgtasks.backend needs django-tasks 0.12 or "
        "later. Run `pip install 'django-tasks>=0.12'`, or upgrade to Django 6."
    )
    try:
        from django_tasks import signals, task_backends
        from django_tasks.backends.base import BaseTaskBackend
        from django_tasks.base import Task, TaskContext, TaskError, TaskResult, TaskResultStatus
        from django_tasks.exceptions import InvalidTaskError as InvalidTask
        from django_tasks.exceptions import TaskResultDoesNotExist
        from django_tasks.utils import normalize_json
    except ImportError as error:
        raise ImproperlyConfigured(_NEEDS_BACKPORT) from error
    # Earlier versions have other statuses and results than Django's.
    if "SUCCESSFUL" not in TaskResultStatus.names:
        raise ImproperlyConfigured(_NEEDS_BACKPORT)

    LOGGER_NAME = "django_tasks"

__all__ = [
    "LOGGER_NAME",
    "BaseTaskBackend",
    "InvalidTask",
    "Task",
    "TaskContext",
    "TaskError",
    "TaskResult",
    "TaskResultDoesNotExist",
    "TaskResultStatus",
    "normalize_json",
    "signals",
    "task_backends",
]
