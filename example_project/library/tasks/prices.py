"""Shows a concurrency limit for each account, which holds across all workers."""

from decimal import Decimal

from django.contrib.auth.models import User
from django.db import transaction

from django_bgtasks import background_task, current_task, enqueue_many
from django_bgtasks.models import Task
from example_project.library.catalogue_client import call
from example_project.library.models import Book


# The catalogue allows each account two calls at a time. Accounts do not wait for each other.
@background_task(concurrency=2, limit_key="{account_id}", backoff=1)
def update_price(account_id: int, book_id: int) -> Decimal:
    price = Decimal(call("GET", f"/accounts/{account_id}/prices/{book_id}"))
    Book.objects.filter(pk=book_id).update(price=price)
    return price


@background_task
def add_up_prices() -> str:
    prices = [task.result for task in current_task().upstream if task.status == "succeeded"]
    return f"Priced {len(prices)} books, worth {sum(prices)} together."


@transaction.atomic
def start_pricing(owner: User, books: int = 20) -> Task:
    """Start a price check, or return the one under way, which has the same books to price."""
    User.objects.select_for_update().get(pk=owner.pk)  # Two clicks at once go one at a time.
    checks = Task.objects.for_ref(owner).filter(name=add_up_prices.name)
    if under_way := checks.filter(finished_at=None).first():
        return under_way
    unpriced = list(owner.books.filter(price=None).values_list("pk", flat=True)[:books])
    quotes = enqueue_many(update_price.prepare(owner.pk, book_id) for book_id in unpriced)
    # A failed quote must not keep the check open, as no other could start.
    total = add_up_prices.using(depends_on=quotes, even_if_failed=True)
    return total.using(ref=owner, title="Price check").enqueue()
