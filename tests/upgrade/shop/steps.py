"""What the site does before and after the upgrade. The test calls each in a process of its own."""

import json
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from zoneinfo import ZoneInfo

from django.utils import timezone, translation
from django.utils.safestring import mark_safe

import django_bgtasks
from django_bgtasks import Priority, enqueue_many, pause_queue, resume_queue
from django_bgtasks.models import Schedule, Tally, Task
from tests.upgrade.shop import tasks
from tests.upgrade.shop.models import Book

FAR = datetime(2099, 1, 1, tzinfo=UTC)
TASK_FIELDS = """name args kwargs queue_name priority status result attempts title description ref
    created_at run_after expires_at started_at finished_at""".split()  # noqa: SIM905
SCHEDULE_FIELDS = """task_name args kwargs options cron every at timezone start_at end_at max_runs
    overlap status next_run_at run_count""".split()  # noqa: SIM905


def values():
    return [
        *(None, True, 2**80, 1.5, float("inf"), "nul \0 and \ud800 and \N{BOOKS}"),
        *([1, (2, 3)], {4}, frozenset({5}), {"$t": 1, (6, 7): 8}, b"\xff", bytearray(b"a")),
        datetime(2031, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
        *(datetime(2031, 1, 1), time(1, 2, 3, 4), date(2031, 5, 1), timedelta(1, 2, 3)),
        *(uuid.UUID(int=9), Decimal("1.10"), mark_safe("<b>"), tasks.Money(Decimal(3), "EUR")),
        *(Path("/a"), PurePosixPath("b"), PureWindowsPath("C:/c"), Book.objects.get(title="a")),
    ]


def package_folder():
    return str(Path(django_bgtasks.__file__).parent.parent)


def fill():
    """Enqueue what a worker will run to its first outcome."""
    Book.objects.bulk_create(Book(title=title) for title in "abcd")
    enqueue_many(tasks.echo.using(ref="ran").prepare(each) for each in values())
    enqueue_many(tasks.export.using(ref=kind).prepare(kind) for kind in ("keys", "ordered", "list"))
    tasks.swapped.enqueue()
    failed = tasks.fragile.using(ref="failed").enqueue()
    retrying = tasks.retrying.using(ref="retrying").enqueue()
    tasks.gather.using(ref="dependant", depends_on=[failed, retrying]).enqueue()
    tasks.gather.using(ref="either way", depends_on=retrying, even_if_failed=True).enqueue()
    enqueue_many(tasks.daily.using(ref="rated").prepare(7) for _ in range(2))
    tasks.blocking.using(ref="running").enqueue()
    tasks.echo.using(ref="cancelled", run_after=FAR).enqueue(1).cancel()
    Schedule.objects.create(name="once", task_name=tasks.echo.name, args=[1], at=timezone.now())


def has_settled():
    counts = {"failed": 5, "scheduled": 1, "running": 1, "ready": 0, "waiting": 3}
    found = {status: Task.objects.filter(status=status).count() for status in counts}
    return found == counts and Tally.objects.exists()


def fill_unstarted():
    """Enqueue what no worker of this version will see."""
    enqueue_many(tasks.echo.using(ref="queued").prepare(value=each) for each in values())
    enqueue_many(tasks.one_at_a_time.using(ref="limited").prepare(n % 2) for n in range(6))
    tasks.reindex.using(ref="unique", run_after=FAR).enqueue(values())
    options = {"priority": Priority.HIGH, "title": "T", "description": "D", "retries": 9}
    tasks.echo.using(ref="paused", queue_name="mail", expires=FAR, timeout=60, **options).enqueue(1)
    pause_queue("mail")
    with translation.override("fr"), timezone.override("Asia/Tokyo"):
        tasks.locale.using(ref="captured").enqueue()
    common = {"task_name": tasks.echo.name, "args": [values()], "options": {"priority": 5}}
    Schedule.objects.create(name="every", every=60, start_at=FAR, max_runs=4, **common)
    Schedule.objects.create(name="off", cron="@daily", end_at=FAR, overlap=True, **common).disable()


def read():
    """Return all that the documented attributes show."""
    found = {}
    for task in Task.objects.all():
        progress = task.progress and (task.progress.done, task.progress.total)
        errors = [(each.type, each.message, each.traceback) for each in task.errors.all()]
        found[task.pk] = repr([[getattr(task, name) for name in TASK_FIELDS], progress, errors])
    for schedule in Schedule.objects.all():
        found[schedule.name] = repr([getattr(schedule, name) for name in SCHEDULE_FIELDS])
    return found


def go_on():
    """Return whether a unique key from before still counts, and let everything run."""
    is_duplicate = tasks.reindex.using(run_after=FAR).enqueue(values()).ref == "unique"
    Task.objects.filter(status__in=["failed", "cancelled"]).retry()
    Task.objects.filter(status="scheduled").run_now()
    Schedule.objects.filter(name="every").update(start_at=timezone.now(), max_runs=1)
    resume_queue("mail")
    return is_duplicate


def unfinished():
    return list(Task.objects.exclude(status="succeeded").values_list("ref", "status"))


def results():
    found = {"expected": [repr(each) for each in values()]}
    for task in Task.objects.order_by("pk"):
        label = task.schedule.name if task.schedule else task.ref
        found.setdefault(label or "", []).append(repr(task.result))
    return found | {"written": Book.objects.filter(title="written once").count()}


def serve(lines):
    """Call the function that each line names, and print what it returns."""
    for line in lines:
        print(json.dumps(globals()[line.strip()]()), flush=True)
