"""Django's tasks framework as a project imports it: before Django 6, that is the backport."""

from importlib import import_module

import django

NAME = "django.tasks" if django.VERSION >= (6,) else "django_tasks"
_package, _exceptions = import_module(NAME), import_module(f"{NAME}.exceptions")

task, default_task_backend = _package.task, _package.default_task_backend
signals = import_module(f"{NAME}.signals")
InvalidTask = _exceptions.InvalidTask if django.VERSION >= (6,) else _exceptions.InvalidTaskError
TaskResultDoesNotExist = _exceptions.TaskResultDoesNotExist
TaskResultMismatch = _exceptions.TaskResultMismatch
