"""The admin in projects that are not set up as `startproject` leaves them."""

import subprocess
import sys

import pytest
from django.db import connection, connections

from django_bgtasks.models import Progress, Task
from django_bgtasks.store import actions
from django_bgtasks.testing import run_tasks
from tests.admin.rows import add_task, add_worker, ago
from tests.admin.visitor import Visitor
from tests.processes import ROOT
from tests.testapp.tasks.admin import charge
from tests.testapp.tasks.basics import echo

pytestmark = pytest.mark.django_db


def repair_a_task(visitor):
    """Go from the overview to a fixed task, following every link on the way. Return the pages."""
    add_worker()
    task = charge.enqueue(-1)
    echo.using(depends_on=[task]).enqueue()
    run_tasks()
    pages = [visitor.open(), visitor.open("task/"), visitor.task(task)]
    links = {link for page in pages for link in page.links if "/django_bgtasks/" in link}
    assert {visitor.open(link).status for link in links} == {200}
    assert "Retried 1 task." in pages[0].press("Retry").text
    run_tasks()
    visitor.open(f"task/{task.pk}/correct/").press("Save and retry", typing={"order_id": "1"})
    run_tasks()
    assert {each.status for each in Task.objects.all()} == {"succeeded"}
    return [*pages, visitor.task(task)]


@pytest.mark.django_db(databases=["default", "other"])
def test_the_queue_may_live_on_another_alias_without_a_router(settings):
    settings.BGTASKS = {"DATABASE": "other"}

    def keep_off(execute, sql, *args):
        assert "bgtasks_" not in sql
        return execute(sql, *args)

    visitor = Visitor()
    with connection.execute_wrapper(keep_off):
        repair_a_task(visitor)


@pytest.mark.parametrize("use_tz", [True, False])
def test_times_are_shown_in_the_projects_zone(settings, use_tz):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Asia/Kolkata"

    text = repair_a_task(Visitor())[-1].text

    assert " IST" in text
    assert " h " not in text.partition("Timeline")[2]


@pytest.mark.once
@pytest.mark.urls("tests.admin.strict_site")
def test_a_site_of_the_projects_own_links_only_to_itself():
    pages = repair_a_task(Visitor(root="/operations/django_bgtasks/"))

    assert not [page.path for page in pages if '"/admin/' in page.html]


@pytest.mark.once
def test_a_locale_formats_figures_but_never_ids_or_geometry(settings, operator):
    settings.LANGUAGE_CODE, settings.USE_THOUSAND_SEPARATOR = "de", True
    worker = add_worker(id=7_654_321)
    task = add_task("running", id=1_234_567, worker_id=worker.pk)
    Progress.objects.create(task=task, done=1000, total=8000, updated_at=ago(0))

    page = operator.task(task)

    assert "1.000 / 8.000" in page.text
    assert 'value="12.5"' in page.html
    for html in (page.html, operator.open().html, operator.open("task/").html):
        assert "1.234.567" not in html
        assert "7.654.321" not in html


def test_a_lasting_connection_serves_each_page_again_and_again(transactional_db):
    add_task("ready")
    visitor = Visitor()

    for path in ["", "task/?status=ready", "task/failures/"] * 6:
        assert visitor.open(path).status == 200


def test_a_large_retry_commits_as_it_goes_under_atomic_requests(transactional_db, monkeypatch):
    monkeypatch.setitem(connections.settings["default"], "ATOMIC_REQUESTS", True)
    in_transaction, id_batches = [], actions._id_batches
    monkeypatch.setattr(
        actions,
        "_id_batches",
        lambda *args: in_transaction.append(connection.in_atomic_block) or id_batches(*args),
    )
    add_task("failed", error_type="KeyError", finished_at=ago(1))

    Visitor().open().press("Retry")

    assert in_transaction == [False]


@pytest.mark.once
def test_the_tags_and_urls_load_in_a_project_without_the_admin_or_auth():
    program = """
import django
from django.conf import settings
settings.configure(INSTALLED_APPS=["django_bgtasks"])
django.setup()
import django_bgtasks.urls
from django.template.backends.django import DjangoTemplates
DjangoTemplates({"NAME": "", "DIRS": [], "APP_DIRS": True, "OPTIONS": {}})
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
