"""Shows the simplest kind of task, and a schedule that ends after a few runs."""

from datetime import timedelta
from typing import Annotated
from uuid import uuid4

import msgspec
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.core.mail import send_mail
from django.core.validators import validate_email

from django_bgtasks import Fail, Priority, background_task, enqueue_many
from django_bgtasks.models import Schedule

# The API's docs page offers this example.
Address = Annotated[str, msgspec.Meta(examples=["ada@example.com"])]


@background_task(queue_name="mail", api=True)
def send_email(to: Address, subject: str, body: str = "") -> str:
    try:
        validate_email(to)
    except ValidationError:
        raise Fail(f"{to!r} is not an email address.") from None
    send_mail(subject, body, None, [to])
    return f"Sent to {to}."


# Atomic, so that a kill halfway through cannot make anyone get the email twice.
@background_task(queue_name="mail", atomic=True)
def send_campaign(subject: str) -> str:
    addresses = list(User.objects.exclude(email="").values_list("email", flat=True))
    bulk_email = send_email.using(priority=Priority.LOW)
    ids = enqueue_many(bulk_email.prepare(to, subject, "New books are in.") for to in addresses)
    return f"Queued {len(ids)} emails."


def schedule_campaign(subject: str, *, runs: int, every: timedelta) -> Schedule:
    return Schedule.objects.create(
        name=f"campaign-{uuid4().hex[:8]}",
        task_name=send_campaign.name,
        args=[subject],
        every=every,
        max_runs=runs,
    )
