"""Warns, in the system checks, of whatever Celery Beat would do and the workers will not."""

from collections.abc import Iterator

from django.core import checks
from django.db import connections
from django.db.models import QuerySet

from django_bgtasks.celery import apps
from django_bgtasks.celery.beat import sending
from django_bgtasks.celery.beat.declarations import left_out, schedule_name
from django_bgtasks.models import Schedule


def unsent_entries() -> Iterator[checks.Warning]:
    for name, reason in left_out.items():
        yield checks.Warning(
            f"Workers will not send {name!r} of Celery's beat_schedule. {reason}",
            hint="Change it, or go on running `celery beat`, which sends only such entries.",
            id="bgtasks.W004",
        )
    if apps.main().conf.beat_cron_starting_deadline is not None:
        yield checks.Warning(
            "Workers ignore Celery's beat_cron_starting_deadline.",
            hint="After downtime, a schedule runs once, however late that is.",
            id="bgtasks.W005",
        )


def unimported_rows() -> Iterator[checks.Warning]:
    # Few of the projects that need the other check have this library.
    from django_celery_beat.models import PeriodicTask

    periodic = PeriodicTask.objects
    known = {*_names(Schedule.rows.all()), *sending.entries(apps.main())}
    names = _names(periodic.filter(enabled=True).exclude(name="celery.backend_cleanup"))
    if missing := [name for name in names if known.isdisjoint([name, schedule_name(name)])]:
        yield checks.Warning(
            f"Workers will not send these tasks of django-celery-beat: {missing!r:.500}.",
            hint="Run `manage.py bgtasks import-beat`, or go on running `celery beat`.",
            id="bgtasks.W006",
        )


def _names(rows: QuerySet[Schedule]) -> list[str]:
    """Return no names if the table is missing, as `migrate` checks before it makes one."""
    if rows.model._meta.db_table not in connections[rows.db].introspection.table_names():
        return []
    return list(rows.order_by("name").values_list("name", flat=True))
