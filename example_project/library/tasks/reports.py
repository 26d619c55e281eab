"""Shows a model instance as an argument, a progress bar, and a file to download at the end."""

import csv
import io

from django.core.files.base import ContentFile

from django_bgtasks import background_task, current_task
from example_project.library.models import Report

COLUMNS = ["title", "genre", "pages", "price"]


def as_text(value):
    """Keep a spreadsheet from running a title as a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


@background_task(queue_name="reports", timeout=300)
def build_report(report: Report) -> str:
    task = current_task()
    books = report.owner.books.order_by("title").values_list(*COLUMNS)
    total = books.count()
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    for done, row in enumerate(books.iterator(), start=1):
        writer.writerow(map(as_text, row))
        task.set_progress(done, total, "Listing books")
    report.file.save("books.csv", ContentFile(text.getvalue().encode()))
    return f"Listed {total} books."
