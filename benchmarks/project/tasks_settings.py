"""The benchmarks' settings, with this queue behind Django's Tasks framework."""

from benchmarks.project.settings import *  # noqa: F403

TASKS = {"default": {"BACKEND": "django_bgtasks.backend.Backend"}}
BGTASKS = {"IMPORTS": ["benchmarks.project.framework_tasks"]}
