"""Shows fan-out and fan-in: a task for each genre, and one that waits for them all."""

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Count, Sum

from django_bgtasks import background_task, current_task, enqueue_many
from django_bgtasks.models import Task
from example_project.library.models import Genre


@background_task(queue_name="reports")
async def measure_shelf(owner: User, genre: str) -> dict[str, int]:
    shelf = owner.books.filter(genre=genre)
    return await shelf.aaggregate(books=Count("pk"), pages=Sum("pages", default=0))


@background_task(queue_name="reports")
def add_up_shelves() -> str:
    shelves = [task.result for task in current_task().upstream]
    books = sum(shelf["books"] for shelf in shelves)
    pages = sum(shelf["pages"] for shelf in shelves)
    return f"{books:,} books with {pages:,} pages, on {len(shelves)} shelves."


@transaction.atomic
def start_summary(owner: User) -> Task:
    shelves = enqueue_many(measure_shelf.prepare(owner, genre) for genre in Genre)
    return add_up_shelves.using(depends_on=shelves, ref=owner, title="Library summary").enqueue()
