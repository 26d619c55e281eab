"""The progress URL shows status and progress, to whoever was given it, for a while."""

import time

import pytest
from django.core import signing
from django.core.exceptions import ImproperlyConfigured
from django.template import Context, Template

from django_bgtasks.models import Progress
from django_bgtasks.progress import progress_url
from tests.admin.rows import add_task, ago
from tests.testapp.tasks.basics import echo

pytestmark = pytest.mark.django_db

urlpatterns = []


def render(task):
    return Template("{% load bgtasks %}{% task_progress task %}").render(Context({"task": task}))


@pytest.fixture
def task():
    task = add_task("running", title="Private", error_type="KeyError")
    Progress.objects.create(task=task, done=1, total=8, message="<b>Books", updated_at=ago(0))
    return task


def test_the_url_gives_status_and_progress_and_nothing_else_in_one_query(
    task, client, settings, django_assert_num_queries
):
    login_required = "django.contrib.auth.middleware.LoginRequiredMiddleware"
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, login_required]

    with django_assert_num_queries(1):
        response = client.get(progress_url(task))

    assert "no-store" in response["Cache-Control"]
    assert response.json() == {
        "status": "running",
        "label": "In progress",
        "ended": False,
        "done": 1,
        "total": 8,
        "percent": 12.5,
        "message": "<b>Books",
    }


def test_the_url_expires(task, client, monkeypatch):
    brief, usual = progress_url(task, expires=600), progress_url(task)
    later = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: later)

    assert (client.get(brief).status_code, client.get(usual).status_code) == (410, 200)


def test_a_token_that_was_not_made_for_the_task_shows_nothing(task, client):
    url = progress_url(task)
    altered = signing.dumps([task.pk + 1, 60]).split(":")[0] + url[url.index(":") : -1]

    for token in (task.pk, altered, signing.dumps([task.pk, 60]), "é:%00:"):
        assert client.get(f"/bgtasks/progress/{token}/").status_code == 404
    type(task).objects.update(status="failed")
    task.delete()
    assert client.get(url).status_code == 404


def test_the_bar_is_right_before_any_script_runs_in_any_locale(task, settings):
    settings.LANGUAGE_CODE = "de"

    html = render(task)

    assert 'value="12.5"' in html
    assert "&lt;b&gt;Books" in html
    assert "Private" not in html
    assert 'value="100.0"' in render(add_task("succeeded"))


def test_a_missing_task_or_urlconf_is_explained(task, settings):
    with pytest.raises(TypeError, match="for a Task"):
        render("")
    settings.ROOT_URLCONF = __name__
    with pytest.raises(ImproperlyConfigured, match=r'include\("django_bgtasks.urls"\)'):
        render(task)


def test_the_label_says_when_a_failure_holds_the_task_up(client):
    failed = add_task("failed")
    child = echo.using(depends_on=[failed]).enqueue()
    grandchild = echo.using(depends_on=[child]).enqueue()
    regardless = echo.using(depends_on=[failed], even_if_failed=True).enqueue()

    def labels():
        tasks = (child, grandchild, regardless)
        return [client.get(progress_url(task)).json()["label"] for task in tasks]

    assert labels() == ["Held up: an earlier step failed"] * 2 + ["Waiting"]
    failed.retry()
    assert labels() == ["Waiting"] * 3


@pytest.mark.once
@pytest.mark.urls("tests.admin.strict_site")
def test_the_bar_says_when_it_is_offline_or_held_up_and_recovers(page, live_server):
    parent = add_task("running")
    page.goto(f"{live_server.url}/export/{echo.using(depends_on=[parent]).enqueue().pk}/")
    label = page.get_by_role("status").first

    page.route("**/progress/**", lambda route: route.abort("internetdisconnected"))
    label.get_by_text("Offline").wait_for()
    page.unroute("**/progress/**")
    label.get_by_text("Waiting").wait_for()
    type(parent).rows.filter(pk=parent.pk).update(status="failed")
    label.get_by_text("an earlier step failed").wait_for()
