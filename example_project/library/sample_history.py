"""Makes up a week of statistics for the charts. A real project never writes these rows."""

import math
import random
from datetime import timedelta

from django.utils import timezone

from django_bgtasks.models import Tally
from example_project.library.tasks.mail import send_email
from example_project.library.tasks.prices import update_price
from example_project.library.tasks.reports import build_report

# The task, its queue, runs a minute, seconds a run, and the share of runs that are retried.
WORKLOAD = [
    (send_email, "mail", 60, 0.01, 0.002),
    (update_price, "default", 25, 0.4, 0.02),
    (build_report, "reports", 4, 0.2, 0),
]


def periods():
    """Yield each start and its length in minutes: by the minute for two hours, then by the hour."""
    now = timezone.now()
    recent = now.replace(minute=0) - timedelta(hours=1)
    for minutes in range(1, 61 + now.minute):
        yield now - timedelta(minutes=minutes), 1
    for hours in range(1, 7 * 24):
        yield recent - timedelta(hours=hours), 60


def tallies():
    rng = random.Random(0)
    for start, minutes in periods():
        time_of_day = 1 - 0.5 * math.cos(start.hour / 24 * math.tau)
        for task, queue_name, rate, seconds, retried in WORKLOAD:
            runs = round(rate * minutes * time_of_day * rng.uniform(0.6, 1.4))
            yield Tally(
                start=start,
                name=task.name,
                queue_name=queue_name,
                succeeded=runs,
                retried=round(runs * retried * rng.expovariate(1)),
                failed=round(runs * 0.002 * rng.expovariate(1)),
                run_seconds=runs * seconds,
                longest_run=seconds * rng.uniform(1, 3),
                wait_seconds=runs * seconds * rng.uniform(1, 8),
            )


def create():
    if not Tally.objects.exists():
        Tally.objects.bulk_create(tallies())
