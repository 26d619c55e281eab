"""Defines the row that tells one version of the project's code from another."""

from django.db import models

from django_bgtasks.models.base import InstantField, Row


class Release(Row):
    """Lists the tasks and declared schedules of one version of the code that a worker has run."""

    # A release that was first seen later has a higher id, and counts as newer.
    id = models.BigAutoField(primary_key=True)
    fingerprint = models.CharField(max_length=32, unique=True)
    task_names = models.JSONField()
    schedule_names = models.JSONField()
    seen_at = InstantField()

    class Meta(Row.Meta):
        db_table = "bgtasks_release"
        default_permissions = ()

    def __str__(self) -> str:
        return self.fingerprint
