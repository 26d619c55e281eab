"""A version of the project's tasks and declared schedules, as a worker has reported it."""

from django.db import models

from django_bgtasks.db.fields import InstantField
from django_bgtasks.models.base import Row


class Release(Row):
    # The ids give the order in which releases were first seen, and so which is the newest.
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
