"""Shows a poller that turns each CSV file dropped in a folder into a task."""

import csv
import io
import time
from contextlib import suppress

from django.conf import settings
from django.contrib.auth.models import User
from django.core.files import File
from django.core.files.storage import default_storage

from django_bgtasks import Fail, background_task, poller
from example_project.library.forms import BookForm

SETTLE_SECONDS = 1


@poller(idle_sleep=0.2, max_idle_sleep=1)
def watch_inbox() -> bool:
    found = False
    for path in settings.INBOX_DIR.glob("*.[cC][sS][vV]"):
        with suppress(FileNotFoundError):  # Another worker's poller was quicker.
            if time.time() - path.stat().st_mtime < SETTLE_SECONDS:
                continue  # It may be half written.
            with path.open("rb") as file:
                name = default_storage.save(f"imports/{path.name}", File(file))
            import_books.using(title=f"Import {name}"[:200]).enqueue(name)
            # Deleted last: a kill then means a second import, which is harmless, not a lost file.
            path.unlink()
            found = True
    return found


@background_task(atomic=True)
def import_books(name: str) -> str:
    """Import a file with the columns owner, title, genre and pages: all of it, or nothing."""
    with default_storage.open(name) as file:
        rows = list(csv.DictReader(io.TextIOWrapper(file, "utf-8-sig", newline="")))
    for line, row in enumerate(rows, start=2):
        form = BookForm(row)
        if not form.is_valid():
            problems = " ".join(f"{field}: {errors[0]}" for field, errors in form.errors.items())
            raise Fail(f"{name}, line {line}. {problems}")
        book = form.cleaned_data
        owner: User = book.pop("owner")
        owner.books.update_or_create(title=book.pop("title"), defaults=book)
    return f"Imported {len(rows)} books."
