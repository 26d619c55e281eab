"""Tasks that stop half-way until the ledger says "mended"."""

import os
from dataclasses import dataclass
from decimal import Decimal

from django.utils import timezone, translation

from django_bgtasks import background_task, current_task, register_type
from tests.ledger import PATH_VARIABLE, Ledger, record, wait_for
from tests.upgrade.shop.models import Book


@dataclass(frozen=True)
class Money:
    amount: Decimal
    currency: str


register_type(Money, lambda money: (money.amount, money.currency), lambda parts: Money(*parts))


def fail_until_mended():
    if not Ledger(os.environ[PATH_VARIABLE]).count("mended"):
        raise ValueError("not mended")


@background_task
def echo(value):
    return value


@background_task
async def locale():
    return translation.get_language(), timezone.get_current_timezone_name()


@background_task
def note_failure(task):
    record("hook", name=task.name)


@background_task(retries=0, on_failure=note_failure)
def fragile():
    fail_until_mended()


@background_task(backoff=3000, atomic=True)
def retrying():
    fail_until_mended()
    Book.objects.create(title="written once")


@background_task
def blocking():
    current_task().set_progress(1, 2, "half")
    record("blocking")
    wait_for("mended")


@background_task
def gather():
    return [parent.status for parent in current_task().upstream]


@background_task(unique=True)
def reindex(value):
    return value


@background_task(concurrency=1, limit_key="{account}")
def one_at_a_time(account):
    return account


@background_task(rate="1/d", limit_key="{account}")
def daily(account):
    return account


@background_task(cron="0 3 29 2 *")
def leap_day(): ...


def work(what):
    record("work", what=what)
    return what


@background_task(retries=0)
def export(kind):
    """Each kind of loop stops in its third item, between two steps and inside another loop."""
    task = current_task()
    books = Book.objects.exclude(title="written once")
    items = {"keys": books, "ordered": books.order_by("-title"), "list": list("abcd")}[kind]
    token = task.step("login", work, f"{kind} login")
    if task.last_checkpoint is None:
        task.checkpoint({"page": (1, work(f"{kind} checkpoint"))})
    for number in task.iterate(range(2), name="finished"):
        work(f"{kind} {number}")
    for item in task.iterate(items):
        task.step("before", work, f"{kind} before {item}")
        for part in task.iterate("xy"):
            if (str(item), part) == ("b" if kind == "ordered" else "c", "y"):
                fail_until_mended()
            work(f"{kind} {item}{part}")
    return token, task.last_checkpoint


@background_task(retries=0)
def swapped():
    """0.1 gave these two loops one place, and the retry meets them in the other order."""
    task = current_task()
    pairs = [("x", "y"), ("y", "x")]
    for first, second in pairs if task.attempt == 1 else pairs[::-1]:
        for book in task.iterate(Book.objects.exclude(title=first).exclude(title=second)):
            if book.title == "c":
                fail_until_mended()
            record("swapped", what=f"{first} {book}")
