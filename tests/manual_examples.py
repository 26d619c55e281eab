"""Run one page's Python examples in the tutorial's new project: `python -m ... PAGE`.

Each function is named for a page. It lends the examples the names that the page leaves to the
reader, runs them as the module `shop.tasks`, and checks that they do what the page says.
"""

import asyncio
import logging.config
import os
import re
import sys
import unittest
from contextlib import ExitStack
from decimal import Decimal
from importlib import import_module
from types import ModuleType, SimpleNamespace
from unittest import mock

import django
from django.conf import settings
from django.contrib.admin import AdminSite
from django.contrib.auth import get_user_model
from django.contrib.auth.decorators import login_required
from django.core import checks, mail
from django.core.management import call_command
from django.db import connection, models, transaction
from django.http import HttpResponse
from django.shortcuts import redirect
from django.template import Context, Template
from django.test import Client, TestCase, override_settings
from django.test.utils import setup_test_environment
from django.urls import path
from django.utils import timezone

from django_bgtasks import Fail, Worker, background_task
from tests import manual

django.setup()

from django_bgtasks.models import Task  # noqa: E402
from django_bgtasks.testing import enqueued, run_tasks  # noqa: E402

shop = sys.modules["shop.tasks"] = import_module("shop").tasks = ModuleType("shop.tasks")
urlpatterns = shop.urlpatterns = import_module(settings.ROOT_URLCONF).urlpatterns
overrides = ExitStack()
text = manual.read(sys.argv[1])
examples = manual.blocks(text, "python")


def run(count=None, **names):
    """Run the next examples, by default all, and put the settings that they give into force."""
    vars(shop).update(names)
    for _ in range(count or len(examples)):
        exec(examples.pop(0), vars(shop))
        given = {key: vars(shop).pop(key) for key in ("BGTASKS", "TASKS") if key in vars(shop)}
        overrides.enter_context(override_settings(**given))


def finish(task):
    run_tasks(delayed=True)
    task.refresh_from_db()
    return task


def log_in():
    client = Client()
    client.force_login(get_user_model().objects.create_superuser("ada"))
    return client


@background_task
def echo(value=None):
    return value


@background_task
def refuse():
    raise Fail("No.")


def readme():
    run()
    assert finish(Task.objects.get()).status == "succeeded"


def tasks():
    run()
    assert Task.objects.filter(pk__in=shop.ids).cancel() == 1000
    assert finish(shop.task).result == "sent 7"


def settings_():
    run()


def admin():
    run(my_site=AdminSite())
    assert shop.my_site.is_registered(Task)


def arguments():
    run()
    money = shop.Money(Decimal("1.10"), "EUR")
    assert finish(echo.enqueue(money)).result == money


def waiting():
    order, shipped = echo.enqueue(), []
    run(2, order=order, reserve_stock=int, ship=lambda *given: shipped.append(given))
    assert finish(Task.objects.for_ref(order).get()).status == "succeeded"
    assert shipped == [(order.pk, {"amount": 5})]
    run(send_reminder=int)
    assert finish(shop.remind_and_wait.enqueue(7)).error.type == "TimeoutError"


def failures():
    run(3)
    assert finish(shop.sync_stock.enqueue("not listed yet")).attempts == 4
    assert [finish(shop.deliver.enqueue(code)).attempts for code in (200, 404, 500)] == [1, 1, 11]
    run()
    with override_settings(ADMINS=["a@example.com" if django.VERSION >= (6,) else ("", "a@b.c")]):
        finish(shop.tell_admins.enqueue(finish(refuse.enqueue())))
    assert mail.outbox[0].body == "No."


def limits():
    run()
    assert [shop.reindex_order.enqueue(7, "again")] == enqueued(shop.reindex_order)
    assert [task.kwargs["version"] for task in enqueued(shop.render_page)] == [2]
    assert finish(shop.call_webhook.enqueue(1, {})).status == "succeeded"


def workflows():
    run(fetch_books=echo, book_ids=[1, 2, 3], text_of=lambda pk: "word " * pk)
    assert finish(shop.report).result == 6


def long_tasks():
    class Book(models.Model):  # noqa: DJ008
        __module__ = "shop.models"
        owner = models.IntegerField()

    with connection.schema_editor() as editor:
        editor.create_model(Book)
    books = [Book.objects.create(owner=7) for _ in range(2)]
    upload = mock.Mock(side_effect=[None, ConnectionError, None])
    run(1, Book=Book, log_in=mock.Mock(return_value="token"), upload=upload)
    assert finish(shop.export_library.enqueue(7)).status == "succeeded"
    assert [call.args[1] for call in upload.mock_calls] == [*books, books[1]]
    shop.log_in.assert_called_once()

    @background_task
    def loops():
        run(1, task=shop.current_task(), list_files=list, folder="ab", convert=mock.Mock())
        run(1, books=books, render_cover=str, upload=mock.Mock())

    assert finish(loops.enqueue()).status == "succeeded"
    assert shop.convert.call_count == shop.upload.call_count == 2

    def orders(after):
        return SimpleNamespace(orders=[] if after else [7], cursor="next")

    run(shop=SimpleNamespace(orders=orders), save_orders=mock.Mock(), transaction=transaction)
    assert finish(shop.import_orders.enqueue()).status == "succeeded"
    shop.save_orders.assert_called_once_with([7])


def middleware():
    sys.modules["shop.tenants"] = shop
    run()

    @background_task
    def whose():
        return shop.current_tenant.get()

    shop.current_tenant.set("acme")
    assert finish(whose.enqueue()).result == "acme"


def monitoring():
    os.environ["METRICS_TOKEN"] = "sesame"
    run(4, send_receipt=refuse, statsd=mock.Mock(), path=path, os=os)
    logging.config.dictConfig(shop.LOGGING)
    finish(refuse.enqueue())
    shop.statsd.increment.assert_called_once_with(f"failed.{refuse.name}")
    assert (
        "bgtasks_tasks" in Client().get("/metrics/tasks", HTTP_AUTHORIZATION="Bearer sesame").text
    )
    run()
    assert finish(echo.enqueue(1)).result == 1


def pollers():
    marketplace = mock.Mock(new_orders=lambda: [SimpleNamespace(id=7)])
    client = mock.AsyncMock(**{"post.return_value": SimpleNamespace(json=lambda: [8])})
    run(1, marketplace=marketplace, import_order=echo)
    run(httpx=SimpleNamespace(AsyncClient=lambda: client), NEXT_EVENTS_URL="", handle_event=echo)
    assert shop.fetch_orders()
    assert asyncio.run(shop.Feed()())
    assert [task.args for task in enqueued()] == [(7,), (8,)]


def progress():
    template = Template(*manual.blocks(text, "django"))
    run(
        export_library=echo,
        login_required=login_required,
        redirect=redirect,
        render=lambda request, name, context: HttpResponse(template.render(Context(context))),
    )
    urlpatterns.append(path("start", shop.start_export))
    urlpatterns.append(path("export", shop.export_page, name="export-page"))
    client = log_in()
    assert "<bgtasks-progress" in client.post("/start", follow=True).text
    run_tasks()
    assert "Download" in client.get("/export").text


def rest_api():
    run()
    client = log_in()
    body = text.partition("-d '")[2].partition("'")[0]
    assert client.post("/api/v1/tasks", body, "application/json").status_code == 201
    assert Task.objects.get().kwargs["amount"] == Decimal("19.99")
    [schedule] = manual.blocks(text, "json")
    assert client.post("/api/v1/schedules", schedule, "application/json").status_code == 201


def schedules():
    background_task(name="shop.tasks.send_report")(lambda region: None)
    run(send_campaign=echo, timezone=timezone, run_tasks=run_tasks)
    assert shop.campaign.tasks.get().result == "New books are in"


def deployment():
    def runs_in_a_worker():
        task = echo.enqueue(7)
        Worker(burst=True).run()
        return task.join(0).result == 7

    # The project is on SQLite, which ignores the example's host and port.
    run(1, DATABASES=settings.DATABASES)
    assert runs_in_a_worker()

    assert not checks.run_checks(databases=["default"])

    run()
    shop.DATABASES["queue"] = {**shop.DATABASES["default"], "NAME": "queue.sqlite3"}
    call_command(*re.search("`manage.py (migrate .+?)`", text)[1].split())
    for alias in ("default", "queue"):
        with transaction.atomic(alias):
            echo.enqueue(alias)
            transaction.set_rollback(True, alias)
    assert [task.args for task in Task.objects.using("queue")] == [("default",)]
    assert runs_in_a_worker()


def testing():
    @background_task
    def send_receipt(order_id):
        shop.send_mail("Receipt", "", None, ["ada@example.com"])

    def pay(request):
        return HttpResponse(send_receipt.enqueue(7).id)

    class Examples(TestCase):
        def test_the_next(self):
            run(1, self=self)

    urlpatterns.append(path("orders/7/pay/", pay))
    run(1, send_receipt=send_receipt, send_mail=mail.send_mail, mock=mock)
    cases = [shop.CheckoutTests("test_a_receipt_is_sent")]
    cases += [Examples("test_the_next") for _ in examples]
    assert unittest.TextTestRunner().run(unittest.TestSuite(cases)).wasSuccessful()


def django_tasks():
    run()
    run_tasks()
    shop.result.refresh()
    assert shop.result.status == "SUCCESSFUL"


if __name__ == "__main__":
    setup_test_environment()
    globals()[{"settings": "settings_"}.get(sys.argv[1], sys.argv[1].replace("-", "_"))]()
    assert not examples, f"Not run: {examples}"
    call_command("check")
