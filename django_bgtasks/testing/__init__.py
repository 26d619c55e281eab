"""Lets a project's tests see which tasks were enqueued, and run them."""

from django_bgtasks.testing import eager
from django_bgtasks.testing.assertions import aassert_enqueued, aenqueued, assert_enqueued, enqueued
from django_bgtasks.testing.running import arun_tasks, run_tasks

__all__ = [
    "aassert_enqueued",
    "aenqueued",
    "arun_tasks",
    "assert_enqueued",
    "enqueued",
    "run_tasks",
]

eager.install()
