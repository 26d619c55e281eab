"""Generates steady traffic for the demo's dashboard."""

import random

from django.contrib.auth.models import User

from django_bgtasks import background_task, enqueue_many
from example_project.library.tasks.mail import send_email
from example_project.library.tasks.summary import start_summary


@background_task(keep=3600)
def simulate_readers() -> str:
    """Stand in for the visitors of a real site, a few of whom mistype their address."""
    addresses = [
        f"reader{random.randrange(1000)}{'.' if random.random() < 0.004 else '@'}example.com"
        for _ in range(random.randrange(1, 8))
    ]
    enqueue_many(send_email.prepare(to, "Your book is due") for to in addresses)
    if random.random() < 0.15:
        start_summary(User.objects.filter(is_staff=False).order_by("?")[0])
    return f"{len(addresses)} readers came by."
