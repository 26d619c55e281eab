"""Shows fairness: one account's thousand tasks do not keep another's few waiting."""

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Sum

from django_bgtasks import background_task, enqueue_many
from django_bgtasks.models import Task
from example_project.library.catalogue_client import call
from example_project.library.models import Book


# Accounts take turns. One that is alone still gets every thread.
@background_task(queue_name="stock", fair_key="{account_id}", backoff=1)
def count_copies(account_id: int, book_id: int) -> None:
    copies = call("GET", f"/accounts/{account_id}/stock/{book_id}")
    Book.objects.filter(pk=book_id).update(copies=copies)


@background_task
def add_up_copies(owner: User) -> str:
    copies = owner.books.aggregate(total=Sum("copies", default=0))["total"]
    return f"The warehouse has {copies:,} copies of your books."


@transaction.atomic
def start_stocktake(owner: User) -> Task:
    books = list(owner.books.values_list("pk", flat=True))
    counts = enqueue_many(count_copies.prepare(owner.pk, book_id) for book_id in books)
    return add_up_copies.using(depends_on=counts, ref=owner, title="Stocktake").enqueue(owner)
