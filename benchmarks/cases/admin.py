"""Whether the admin stays quick on a large table, with a backlog and many failures too."""

import time
from datetime import timedelta
from statistics import median
from urllib.parse import urlencode

from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from benchmarks.case import case, growing
from benchmarks.copies import settle
from django_bgtasks.models import Tally, Task
from django_bgtasks.status import Status
from django_bgtasks.store import stats

ROOT = "/admin/django_bgtasks/"
SETTINGS = "benchmarks.project.admin_settings"
NAMES, QUEUES = 21, 7
VIEWS = 5

# A week of tasks. One in 100 has failed, all through the table, so that each is on a page of its
# own. The newest tenth is scheduled, and a fiftieth, from the middle of the week, is still ready.
FILL = f"""
    INSERT INTO bgtasks_task (
        created_at, run_after, keep, attempts, failures, crashes, priority, claim_order,
        never_prefetch, has_dependants, cancel_requested, status, name, queue_name, payload,
        started_at, finished_at, prune_at, error_type, encoded_result, ref
    )
    SELECT at, at + (status = 'scheduled')::int * interval '30 days', 604800, ended::int,
        0, 0, 0, 0, false, false, false,
        status, 'shop.tasks.task_' || n %% {NAMES}, 'queue' || n %% {QUEUES},
        '[[' || n || '],{{}}]',
        CASE WHEN ended THEN at END, CASE WHEN ended THEN at END,
        CASE WHEN status = 'succeeded' THEN at + interval '8 days' END,
        CASE WHEN status = 'failed' THEN 'ConnectionError' END,
        CASE WHEN n %% 5003 = 0 THEN '"' || repeat('x', 100000) || '"' END,
        CASE WHEN n %% 101 = 0 THEN 'shop.order:' || n END
    FROM generate_series(1, %(size)s) AS n,
    LATERAL (SELECT now() - interval '7 days' * (1 - n::float / %(size)s) AS at, CASE
        WHEN n %% 100 = 0 THEN 'failed'
        WHEN n > %(size)s * 0.9 THEN 'scheduled'
        WHEN n BETWEEN %(size)s * 0.5 AND %(size)s * 0.52 THEN 'ready'
        ELSE 'succeeded' END AS status OFFSET 0) AS kind,
    LATERAL (SELECT status IN ('succeeded', 'failed') AS ended) AS state"""

FILL_ERRORS = """
    INSERT INTO bgtasks_error (task_id, attempt, type, message, traceback, created_at)
    SELECT id, 1, error_type, 'The server refused request ' || id, '', finished_at
    FROM bgtasks_task WHERE status = 'failed'"""


def fill(size):
    with connection.cursor() as cursor:
        cursor.execute(FILL, {"size": size})
        cursor.execute(FILL_ERRORS)
    now = timezone.now()
    Tally.objects.bulk_create(
        Tally(
            start=now - timedelta(minutes=minutes),
            name=f"shop.tasks.task_{number}",
            queue_name=f"queue{number % QUEUES}",
            succeeded=50,
            failed=1,
        )
        for minutes in [*range(120), *range(120, 7 * 24 * 60, 60)]
        for number in range(NAMES)
    )
    while stats.merge():
        pass
    settle()


def operator():
    from django.contrib.auth.models import User

    client = Client()
    client.force_login(User.objects.get_or_create(username="ops", is_staff=1, is_superuser=1)[0])
    return client


def pages(size):
    midweek = (timezone.now() - timedelta(days=5)).date()
    filters = [
        *(f"status={status}" for status in Status.values),
        f"cursor={size // 2}",
        f"until={size // 2}",
        "order=oldest",
        "name=task_3",
        "name=nothing",
        "search=%237",
        f"search={midweek}",
        "name=shop.tasks.task_3",
        "name=no.such.task",
        "name=shop.tasks.task_3&status=failed",
        "queue_name=queue3&status=ready",
        "queue_name=nowhere",
        "error_type=KeyError",
        "ref=shop.order:101",
        "schedule_id=1",
        "worker_id=1",
        f"created_before={midweek}",
        "search=task_3",
        "search=nothing",
        "search=nothing&status=failed",
    ]
    return {
        "overview": ["", "?span=day", "?span=week"],
        "task list": ["task/", *(f"task/?{each}" for each in filters)],
        "failures": ["task/failures/"],
        "confirming a retry of all failed": [f"task/confirm/?{urlencode(retry_all_form())}"],
        "other pages": [
            f"task/{min(size, 5003)}/change/",
            "task/1/change/",
            f"task/{size}/send/",
            "queue/",
            "workerprocess/",
        ],
    }


def view(client, path):
    """Return the median milliseconds of a page, and its number of queries."""
    times = []
    for _ in range(VIEWS):
        with CaptureQueriesContext(connection) as queries:
            began = time.perf_counter()
            assert client.get(ROOT + path).status_code == 200, path
            times.append(1000 * (time.perf_counter() - began))
    return median(times), len(queries)


def retry_all_form():
    as_of = timezone.now().isoformat()
    return {"action": "retry", "all": 1, "filters": "status=failed", "as_of": as_of}


def retry_all_failed(client):
    began = time.perf_counter()
    client.post(ROOT + "task/act/", retry_all_form() | {"confirmed": "yes"})
    elapsed = time.perf_counter() - began
    assert not Task.objects.filter(status=Status.FAILED).exists()
    return elapsed


@case(
    "admin",
    f"The admin with N tasks, 1% of them failed: the slowest page of each kind, median of {VIEWS}",
    growing(1_000_000, 10_000_000),
    settings=SETTINGS,
    lower_is_better=True,
)
def admin(trial):
    fill(trial.size)
    client = operator()
    views = {kind: [view(client, p) for p in paths] for kind, paths in pages(trial.size).items()}
    return {
        **{f"{kind}, ms": max(ms for ms, _ in each) for kind, each in views.items()},
        "most queries": max(count for each in views.values() for _, count in each),
        "retrying all failed, s": retry_all_failed(client),
    }
