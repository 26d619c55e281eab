"""Shows a long task that resumes where it stopped after a failure, a kill or a deploy."""

from django.contrib.auth.models import User

from django_bgtasks import background_task, current_task
from example_project.library.catalogue_client import call


# The count of retries is reset whenever an attempt gets further than the last, so five are
# enough however often the service fails.
@background_task(queue_name="exports", retries=5, backoff=0.5)
def export_library(owner: User) -> str:
    task = current_task()
    export = task.step("open", call, "POST", "/exports")
    for book in task.iterate(owner.books.all(), save_every=0):
        call("PUT", f"/exports/{export}/books/{book.pk}", {"title": book.title})
    return f"Exported {owner.books.count()} books."
