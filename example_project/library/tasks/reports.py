"""Shows a model instance as an argument, a progress bar, and a file to download at the end."""

import csv
import io

from django.core.files.base import ContentFile

from django_bgtasks import background_task, current_task
from example_project.library.catalogue_client import call
from example_project.library.models import Report

COLUMNS = ["title", "genre", "pages", "price"]
BOOKS_PER_CALL = 50


def as_text(value):
    """Keep a spreadsheet from running a title as a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


@background_task(queue_name="reports", timeout=300, backoff=1)
def build_report(report: Report) -> str:
    task = current_task()
    books = list(report.owner.books.order_by("title").values_list("pk", *COLUMNS))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*COLUMNS, "rating"])
    for done in range(0, len(books), BOOKS_PER_CALL):
        task.set_progress(done, len(books), "Looking up ratings")
        batch = books[done : done + BOOKS_PER_CALL]
        ratings = call("GET", "/ratings/" + ",".join(str(pk) for pk, *_ in batch))
        for (_, *row), rating in zip(batch, ratings, strict=True):
            writer.writerow([*map(as_text, row), rating])
    task.set_progress(len(books), len(books))
    report.file.save("books.csv", ContentFile(text.getvalue().encode()))
    return f"Listed {len(books)} books."
