"""Defines the rows in which Celery's results and canvas keep what no task's own row can hold."""

from django.db import models

from django_bgtasks.models.base import InstantField, Row


class CeleryRecord(Row):
    """Holds one fact about a Celery task, group or chord, such as its state or a part's result."""

    id = models.BigAutoField(primary_key=True)
    # Celery's ids may be any text, so they are stored as digests.
    subject = models.CharField(max_length=32)
    name = models.CharField(max_length=32)
    value = models.BinaryField(default=b"")
    number = models.BigIntegerField(default=0)
    stored_at = InstantField()
    expires_at = InstantField(null=True)

    class Meta(Row.Meta):
        db_table = "bgtasks_celery"
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(name="bgtasks_celery_once", fields=["subject", "name"])
        ]
        indexes = [models.Index(name="bgtasks_celery_expiring", fields=["expires_at"])]

    def __str__(self) -> str:
        return f"{self.name} of {self.subject}"
