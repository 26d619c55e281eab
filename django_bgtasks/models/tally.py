"""Defines the row behind the charts and the metrics."""

from django.db import models

from django_bgtasks.models.base import InstantField, Row
from django_bgtasks.validators import NAME_LENGTH, QUEUE_NAME_LENGTH


class Tally(Row):
    """Counts the attempts of one task name and queue in one period. It outlives the tasks.

    Workers insert these rows every few seconds, and housekeeping merges them.
    """

    start = InstantField()
    # The period's length in seconds; 0 for a row as a worker wrote it; -1 for all time.
    period = models.IntegerField(default=0)
    name = models.CharField(max_length=NAME_LENGTH)
    queue_name = models.CharField(max_length=QUEUE_NAME_LENGTH)
    succeeded = models.BigIntegerField(default=0)
    failed = models.BigIntegerField(default=0)
    retried = models.BigIntegerField(default=0)
    run_seconds = models.FloatField(default=0)
    longest_run = models.FloatField(default=0)
    wait_seconds = models.FloatField(default=0)

    class Meta(Row.Meta):
        db_table = "bgtasks_tally"
        default_permissions = ()
        indexes = [models.Index(name="bgtasks_tally_period", fields=["period", "start"])]

    def __str__(self) -> str:
        return f"{self.name} from {self.start}"
