"""The site's process, which reads each row both before and after a worker changes it."""

import subprocess
import sys
from contextlib import contextmanager

import django
from django.apps import apps
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.urls import reverse


@contextmanager
def queries(count):
    with CaptureQueriesContext(connection) as captured:
        yield
    assert len(captured) == count, captured.captured_queries


def main():
    from django.contrib.auth.models import User

    from django_bgtasks.models import Task
    from tests.hosts.caching.models import Chore
    from tests.hosts.caching.tasks import divide

    good, bad = divide.enqueue(6, 3), divide.enqueue(1, 0)
    Chore.objects.create(task=good)
    client = Client(SERVER_NAME="localhost")
    client.force_login(User.objects.create_superuser("admin"))
    page = reverse("admin:django_bgtasks_task_change", args=[bad.pk])

    def read():
        return (
            Task.objects.get(pk=good.pk).status,
            Chore.objects.get().task.status,
            bad.errors.count(),
            "ZeroDivisionError" in client.get(page).text,
        )

    def read_joined():
        return (
            Chore.objects.select_related("task").get().task.status,
            Chore.objects.filter(task__status="succeeded").count(),
            Chore.objects.filter(task__in=Task.objects.filter(status="succeeded")).count(),
        )

    assert read() == ("ready", "ready", 0, False)
    assert read_joined() == ("ready", 0, 0)
    assert Chore.objects.count() == 1

    subprocess.run([sys.executable, "-m", "django", "run_bgtasks", "--burst"], check=True)

    assert good.join(timeout=5).result == 2
    assert read() == ("succeeded", "succeeded", 1, True)
    if apps.is_installed("cachalot"):
        assert read_joined() == ("succeeded", 1, 1)
    divide.enqueue(1, 1)
    with queries(0):
        assert Chore.objects.count() == 1
    if apps.is_installed("cachalot"):
        with connection.cursor() as cursor:
            cursor.execute("DELETE FROM tasks_task WHERE task_id IN (SELECT id FROM bgtasks_task)")
        assert Chore.objects.count() == 0
        # The project has listed this app as uncachable.
        with queries(2):
            assert User.objects.count() == User.objects.count()


if __name__ == "__main__":
    django.setup()
    with connection.schema_editor() as editor:
        editor.create_model(apps.get_model("caching.Chore"))
    main()
