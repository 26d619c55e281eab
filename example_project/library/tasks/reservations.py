"""Shows a task that waits for a person, for days if need be, without holding a thread."""

from datetime import timedelta

from django.core.mail import send_mail

from django_bgtasks import background_task, current_task
from example_project.library.models import Book

KEPT_FOR = timedelta(days=3)


@background_task(queue_name="mail")
def reserve_book(book: Book) -> str:
    # It starts again from here when the wait ends. As a step, this email is not sent again.
    task, to = current_task(), [book.owner.email]
    task.step("invite", send_mail, "Ready to collect", f"We have put “{book}” aside.", None, to)
    task.set_progress(1, 2, f"“{book}” is at the desk for three days.")
    try:
        reader = task.wait_for("collected", timeout=KEPT_FOR)
    except TimeoutError:
        send_mail("Reservation lapsed", f"“{book}” is back on the shelf.", None, to)
        return f"Nobody collected “{book}”."
    send_mail("Your loan", f"Please return “{book}” within four weeks.", None, to)
    return f"Lent “{book}” to {reader}."
