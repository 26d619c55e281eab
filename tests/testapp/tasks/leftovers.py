"""Tasks that leave things on their thread and their connections, and tasks that look for them."""

import asyncio
import decimal
import logging.config
import threading
from contextvars import ContextVar

from asgiref.local import Local
from asgiref.sync import sync_to_async
from django.db import connection, connections, transaction
from django.templatetags.static import static
from django.urls import get_urlconf, reverse, set_script_prefix, set_urlconf
from django.utils import timezone, translation

from django_bgtasks import background_task
from tests.ledger import record, wait_for
from tests.testapp.models import Note

variable, local = ContextVar("variable", default=None), Local()
kept = threading.local()


def run_sql(statement, alias="default"):
    with connections[alias].cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


def session_id():
    return f"SELECT {'pg_backend_pid' if connection.vendor == 'postgresql' else 'connection_id'}()"


@background_task(retries=0)
def sql(*statements, alias="default"):
    """Return the first value of the last statement."""
    return [run_sql(each, alias) for each in statements][-1]


@background_task(retries=0)
async def asql(*statements, alias="default"):
    return [await sync_to_async(run_sql)(each, alias) for each in statements][-1]


@background_task(retries=0)
async def sql_on_any_thread(*statements):
    return await asyncio.to_thread(sql, *statements)


@background_task(retries=0)
async def asql_with_a_pause(before, after):
    await sync_to_async(run_sql)(before)
    record("paused")
    await asyncio.to_thread(wait_for, "go")
    return await sync_to_async(run_sql)(after)


@background_task(retries=0)
def sql_when_told(statement, alias):
    record("waiting")
    wait_for("go")
    return run_sql(statement, alias)


@background_task(retries=0)
def links():
    return [reverse("admin:index"), static("site.css")]


@background_task(retries=0)
async def alinks():
    return [*links(), *await sync_to_async(links)()]


def refuse_queries(execute, *query):
    raise AssertionError("This wrapper belongs to another task.")


@background_task(retries=0)
def litter():
    Note.objects.count()
    set_urlconf("tests.api.urls")
    set_script_prefix("/litter/")
    translation.activate("de")
    timezone.activate("Asia/Tokyo")
    variable.set("litter")
    local.value = "litter"
    decimal.getcontext().prec = 3
    connection.litter = True
    connection.force_debug_cursor = True
    connection.settings_dict["OPTIONS"]["litter"] = True
    connection.execute_wrappers.append(refuse_queries)


@background_task(retries=0)
def litter_without_a_query(how):
    if how == "attribute":
        connection.litter = True
    elif how == "settings":
        connection.settings_dict["OPTIONS"]["litter"] = True
    elif how == "wrapper":
        connection.execute_wrappers.append(refuse_queries)


@background_task(retries=0)
def look_around():
    return {
        "urls": (get_urlconf(), reverse("admin:index")),
        "locale": (translation.get_language(), timezone.get_current_timezone_name()),
        "variables": (variable.get(), getattr(local, "value", None), decimal.getcontext().prec),
        "connection": (hasattr(connection, "litter"), connection.force_debug_cursor),
        "options": sorted(connection.settings_dict["OPTIONS"]),
        "notes": Note.objects.count(),
    }


@background_task(retries=0)
async def in_a_sync_call(name):
    return await sync_to_async(globals()[name].__call__)()


@background_task(retries=0)
def leave_a_callback():
    transaction.atomic().__enter__()
    transaction.on_commit(lambda: record("callback"))


@background_task(retries=0)
def ordinary_work():
    with transaction.atomic():
        note = Note.objects.create(text="SET a; b")
        with transaction.atomic():
            Note.objects.select_for_update().filter(pk=note.pk).update(text="@advisory_lock")
        list(Note.objects.iterator())
        note.delete()
        links.enqueue()
    return run_sql(session_id())


@background_task(retries=0)
def start_playwright():
    from playwright.sync_api import sync_playwright

    return sync_playwright().start().chromium.name


@background_task(retries=0, atomic=True)
def write_and_start_playwright():
    Note.objects.create(text="before Playwright")
    return start_playwright()


@background_task(retries=0)
def render_in_a_kept_browser(chromium, html):
    from playwright.sync_api import sync_playwright

    if not hasattr(kept, "browser"):
        kept.browser = sync_playwright().start().chromium.launch(executable_path=chromium)
    with kept.browser.new_page() as page:
        page.set_content(html)
        return page.inner_text("b")


@background_task(retries=0)
def visit_tenant(schema, query=True):
    if schema:
        connection.set_schema(schema)
    return query and (run_sql("SELECT current_schema()"), run_sql("SELECT pg_backend_pid()"))


@background_task(retries=0)
async def avisit_tenant(schema, pause=False):
    if schema:
        await sync_to_async(lambda: connection.set_schema(schema))()
    await sync_to_async(Note.objects.count)()
    if pause:
        record("paused")
        await asyncio.to_thread(wait_for, "go")
    return await sync_to_async(visit_tenant.__call__)(None)


@background_task(retries=0)
def configure_logging_and_fail():
    logging.config.dictConfig({"version": 1})
    raise ValueError("went wrong")


@background_task(retries=0, atomic=True)
def insert(text):
    Note.objects.create(text=text)


@background_task(retries=0, atomic=True)
def update_both(first, second):
    """Two of these, in opposite orders, conflict under any isolation."""
    for pk in (first, second):
        with transaction.atomic():
            Note.objects.filter(pk=pk).update(text=f"from {first}")
        record("updated")
        wait_for("updated", count=2)
