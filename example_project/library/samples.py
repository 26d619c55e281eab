"""Creates sample data and tasks, so that the dashboard has something to show at once."""

import itertools
import random
from datetime import timedelta

from django.contrib.auth.models import User
from django.db import transaction
from django.utils import timezone

from django_bgtasks import enqueue_many
from django_bgtasks.models import Schedule
from example_project.library.models import Book, Genre, Visit
from example_project.library.tasks.export import export_library
from example_project.library.tasks.mail import schedule_campaign, send_email
from example_project.library.tasks.prices import start_pricing
from example_project.library.tasks.readers import simulate_readers
from example_project.library.tasks.reports import build_report
from example_project.library.tasks.summary import start_summary

LOGIN = "demo"
BRANCHES = ["north-branch", "south-branch", "harbour-branch"]

ADJECTIVES = "Silent Hidden Last Northern Burning Paper Distant Golden Winter Restless"
NOUNS = "River Atlas Garden Harbour Orchard Library Signal Mountain Island Clock"
TITLES = [
    f"The {adjective} {noun}, Volume {volume}"
    for adjective, noun, volume in itertools.product(
        ADJECTIVES.split(), NOUNS.split(), range(1, 11)
    )
]


def create_account(username, *, books):
    user, created = User.objects.get_or_create(
        username=username, defaults={"email": f"{username}@example.com"}
    )
    if created:
        rng = random.Random(username)
        Book.objects.bulk_create(
            Book(
                owner=user,
                title=title,
                genre=rng.choice(Genre.values),
                pages=rng.randrange(60, 900),
            )
            for title in TITLES[:books]
        )
    return user


@transaction.atomic
def create_data():
    """Create whatever is missing, and return the account to log in with."""
    for branch in BRANCHES:
        create_account(branch, books=200)
    if not Visit.objects.exists():
        now = timezone.now()
        Visit.objects.bulk_create(
            Visit(path="/", at=now - timedelta(hours=hours)) for hours in range(0, 90 * 24, 3)
        )
    return create_account(LOGIN, books=1000)


@transaction.atomic
def enqueue_work(user):
    """Enqueue some of everything: quick and long work, work that waits, and work that fails."""
    export_library.using(ref=user, title="Library export").enqueue(user)
    start_summary(user)
    for branch in User.objects.filter(username__in=BRANCHES):
        start_pricing(branch, books=40)
        report = branch.reports.create()
        build_report.using(ref=report, title=f"Report for {branch}").enqueue(report)

    enqueue_many(send_email.prepare(f"reader{n}@example.com", "Welcome") for n in range(150))
    for hours in (1, 6, 24):
        reminder = send_email.using(run_after=timedelta(hours=hours), title="Reminder")
        reminder.enqueue(user.email, "Your book is due")

    # These fail until an operator corrects the address. The follow-up waits for the last one.
    for address in ("reader7.example.com", "reader8@example"):
        failing = send_email.using(title="Welcome email").enqueue(address, "Welcome")
    send_email.using(depends_on=[failing], title="Follow-up").enqueue(user.email, "Card delivered")

    schedule_campaign("This week's books", runs=3, every=timedelta(seconds=30))
    Schedule.objects.get_or_create(
        name="simulated-readers",
        defaults={"task_name": simulate_readers.name, "every": timedelta(seconds=5)},
    )
