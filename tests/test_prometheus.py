from datetime import timedelta

import pytest
from django.contrib.auth.models import Permission, User
from django.urls import path
from django.utils import timezone
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from django_bgtasks import enqueue_many, pause_queue
from django_bgtasks.models import Task
from django_bgtasks.prometheus import Collector, metrics_view
from django_bgtasks.store import stats
from django_bgtasks.store.reports import overview
from django_bgtasks.testing import run_tasks
from tests.testapp.tasks.basics import echo, lenient
from tests.waiting import wait_until

urlpatterns = [path("metrics", metrics_view)]
pytestmark = [pytest.mark.django_db, pytest.mark.urls(__name__)]


@pytest.fixture
def scrape(client, settings):
    """Return a function that reads one figure, as Prometheus would."""
    settings.BGTASKS = {"METRICS_TOKEN": "secret"}

    def scrape(name, **labels):
        text = client.get("/metrics", headers={"Authorization": "Bearer secret"}).text
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        found = [s.value for s in samples if (s.name, s.labels) == (f"bgtasks_{name}", labels)]
        return found[0] if found else None

    return scrape


def test_gauges_show_each_queue_as_it_stands(scrape):
    odd = 'a "b" \\ é'
    echo.using(queue_name=odd, run_after=timezone.now() - timedelta(hours=1)).enqueue()
    late = echo.using(run_after=60).enqueue()
    Task.objects.filter(pk=late.pk).update(run_after=timezone.now() - timedelta(hours=2))
    pause_queue(odd)

    assert scrape("tasks", queue=odd, status="ready") == 1
    assert scrape("tasks", queue="default", status="ready") == 0
    assert scrape("tasks", queue="default", status="scheduled") == 1
    assert [scrape("queue_paused", queue=name) for name in (odd, "default")] == [1, 0]
    assert scrape("queue_latency_seconds", queue=odd) == pytest.approx(3600, rel=0.1)
    assert scrape("overdue_seconds") == pytest.approx(7200, rel=0.1)
    assert (scrape("workers"), scrape("stuck_tasks")) == (0, 0)


def test_a_count_that_stopped_early_says_so(scrape, monkeypatch):
    monkeypatch.setattr(overview, "COUNT_CAP", 2)
    enqueue_many(echo.prepare() for _ in range(3))

    assert scrape("tasks", queue="default", status="ready") == 2
    assert scrape("tasks_capped", queue="default", status="ready") == 1


def test_counters_outlive_the_tasks_that_they_count(scrape):
    lenient.using(retries=2).enqueue("error")
    run_tasks(delayed=True)
    stats.merge()
    Task.objects.all().delete()

    labels = {"task": lenient.name, "queue": "default"}
    outcomes = ("succeeded", "retried", "failed")
    assert [scrape("attempts_total", outcome=each, **labels) for each in outcomes] == [0, 2, 1]
    assert scrape("run_seconds_count", **labels) == 3
    assert scrape("run_seconds_sum", **labels) > 0


def test_the_work_of_all_processes_adds_up(scrape, start_worker):
    worker = start_worker("--processes", 2, "--prefetch", 1)
    wait_until(lambda: scrape("workers") == 2)
    enqueue_many(echo.prepare() for _ in range(40))
    wait_until(lambda: not Task.objects.filter(finished_at=None).exists())
    worker.stop()

    assert scrape("attempts_total", task=echo.name, queue="default", outcome="succeeded") == 40
    assert scrape("workers") == 0


@pytest.mark.once
@pytest.mark.parametrize(
    ("token", "header", "status"),
    [
        (None, "", 401),
        (None, "Bearer None", 401),
        ("", "Bearer ", 401),
        ("secret", "Bearer wröng", 401),
        ("secret", "Basic secret", 401),
        ("secret\n", "bearer  secret", 200),
    ],
)
def test_only_the_right_token_opens_the_page(client, settings, token, header, status):
    settings.BGTASKS = {"METRICS_TOKEN": token}
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE,
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
    ]
    response = client.get("/metrics", headers={"Authorization": header})

    assert (response.status_code, "bgtasks_workers" in response.text) == (status, status == 200)


@pytest.mark.once
@pytest.mark.parametrize(
    ("is_staff", "may_view", "status"), [(True, True, 200), (True, False, 401), (False, True, 401)]
)
def test_staff_who_may_view_tasks_need_no_token(client, is_staff, may_view, status):
    user = User.objects.create(username="user", is_staff=is_staff)
    user.user_permissions.set(Permission.objects.filter(codename="view_task")[: int(may_view)])
    client.force_login(user)

    assert client.get("/metrics").status_code == status


@pytest.mark.once
def test_the_collector_joins_a_registry_without_a_query(django_assert_num_queries):
    registry = CollectorRegistry(auto_describe=True)
    with django_assert_num_queries(0):
        registry.register(Collector())

    assert registry.get_sample_value("bgtasks_workers") == 0
