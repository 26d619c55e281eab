from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from datetime import timezone as FixedZone

import pytest
from django.utils import timezone, translation

from django_bgtasks import enqueue_many
from django_bgtasks.middleware import Middleware
from django_bgtasks.models import Task
from django_bgtasks.testing import run_tasks
from tests.bodies import enqueue, fresh, in_coroutine, raising
from tests.testapp.models import Note
from tests.testapp.tasks.basics import doomed, echo

pytestmark = [pytest.mark.django_db, pytest.mark.once]

LOCALE = "django_bgtasks.middleware.LocaleMiddleware"
both_kinds = pytest.mark.parametrize("kind", [lambda body: body, in_coroutine])
tenant = ContextVar("tenant", default=None)
events = []


class Tenant(Middleware):
    def capture(self):
        return tenant.get()

    @contextmanager
    def wrap(self, task, captured):
        events.append((type(self).__name__, captured))
        tenant.set(captured)
        with suppress(Exception):
            yield
        events.append(f"left {type(self).__name__}")


class Inner(Tenant):
    pass


class Querying(Middleware):
    @asynccontextmanager
    async def awrap(self, task, captured):
        events.append(await Note.objects.acount())
        with suppress(Exception):
            yield


class Broken(Middleware):
    def wrap(self, task, captured):
        raise LookupError("no such tenant")


@pytest.fixture
def install(settings):
    def install(*paths):
        paths = [path if "." in path else f"{__name__}.{path}" for path in paths]
        settings.BGTASKS = {"MIDDLEWARE": paths}

    yield install
    events.clear()
    tenant.set(None)


def locale():
    return [translation.get_language(), timezone.get_current_timezone_name()]


@both_kinds
@pytest.mark.parametrize(
    ("language", "zone", "name"),
    [
        ("fr", "Asia/Tokyo", "Asia/Tokyo"),
        (None, FixedZone(timedelta(hours=-3)), "UTC-03:00"),
    ],
)
def test_the_locale_travels_with_its_task_and_no_further(install, kind, language, zone, name):
    install(LOCALE)
    with translation.override(language), timezone.override(zone):
        first = enqueue(kind(locale))
    second = enqueue(kind(locale))
    run_tasks()

    assert fresh(first).result == [language, name]
    assert (fresh(second).result, second.terms) == (["en-us", "UTC"], None)


def test_each_call_of_a_batch_captures_for_itself(install):
    install("Tenant")
    enqueue_many([(tenant.set(name), echo.prepare())[1] for name in ("a", "a", "b", None)])
    run_tasks()

    assert [event[1] for event in events[::2]] == ["a", "a", "b", None]


@both_kinds
def test_the_first_is_outermost_and_a_model_arrives_fetched(install, kind):
    install("Tenant", "Inner")
    tenant.set(note := Note.objects.create(text="acme"))
    task = enqueue(kind(lambda: tenant.get().text))
    run_tasks()

    assert fresh(task).result == "acme"
    assert events == [("Tenant", note), ("Inner", note), "left Inner", "left Tenant"]


@both_kinds
@pytest.mark.parametrize("name", ["Tenant", "Querying"])
def test_no_wrapper_can_make_a_failure_a_success(install, kind, name):
    install(name)
    task = enqueue(kind(raising(ValueError())))
    run_tasks()

    assert (fresh(task).status, task.error.type) == ("failed", "ValueError")


def test_awrap_may_use_the_async_orm(install):
    install("Querying")
    enqueue(in_coroutine(lambda: None))
    run_tasks(raise_failures=True)

    assert events == [0]


@both_kinds
def test_a_task_never_runs_outside_a_wrapper_that_failed(install, kind):
    install("Tenant", "Broken")
    task = enqueue(kind(lambda: events.append("ran")))
    run_tasks()

    assert fresh(task).error.message == "no such tenant"
    assert events == [("Tenant", None), "left Tenant"]


def test_a_task_enqueued_before_the_middleware_was_added_or_removed_still_runs(install):
    echo.enqueue()
    install("Tenant")
    tenant.set("a")
    echo.enqueue()
    install(LOCALE)
    run_tasks()

    assert Task.objects.filter(status="succeeded").count() == 2


def test_a_failure_hook_runs_for_the_tenant_of_the_task_that_failed(install):
    install("Tenant")
    token = tenant.set("acme")
    doomed.enqueue()
    tenant.reset(token)
    run_tasks()
    tenants = [event[1] for event in events if isinstance(event, tuple)]

    assert tenants == ["acme"] * 3


def test_unique_calls_of_two_tenants_stay_apart_but_those_of_two_languages_do_not(install):
    install("Tenant", "django_bgtasks.middleware.LocaleMiddleware")
    ids = []
    for name, language in [("acme", "fr"), ("acme", "de"), (Note.objects.create(), "fr")]:
        token = tenant.set(name)
        with translation.override(language):
            ids.append(echo.using(unique=True).enqueue().pk)
        tenant.reset(token)

    assert ids[0] == ids[1] != ids[2]
