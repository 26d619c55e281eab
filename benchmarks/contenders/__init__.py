"""A module for each queue, which declares the shared bodies as its tasks and says how it is run."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

PYTHON = [sys.executable, "-m"]
MANAGE = [sys.executable, str(Path(__file__).parents[1] / "project" / "manage.py")]


class Listing(NamedTuple):
    title: str
    package: str | None
    kind: str  # "ours", "database", "redis" or "baseline"
    keeps_results_in_redis: bool = False

    @property
    def needs_redis(self) -> bool:
        return self.kind == "redis" or self.keeps_results_in_redis


CONTENDERS = {
    "bgtasks": Listing("django-bgtasks", None, "ours"),
    "pgqueuer": Listing("pgqueuer", "pgqueuer", "database"),
    "procrastinate": Listing("Procrastinate", "procrastinate", "database"),
    "dbos": Listing("DBOS", "dbos", "database"),
    "tasks_bgtasks": Listing("django.tasks (django-bgtasks)", None, "ours"),
    "tasks_db": Listing("django-tasks-db", "django-tasks-db", "database"),
    "ox": Listing("django-ox", "django-ox", "database"),
    "huey_sqlite": Listing("Huey (SQLite)", "huey", "database"),
    "celery": Listing("Celery (Redis)", "celery", "redis"),
    "celery_pgmq": Listing("Celery (PGMQ)", "pgmq", "database", keeps_results_in_redis=True),
    "celery_bgtasks": Listing("Celery (django-bgtasks)", "celery", "ours"),
    "dramatiq": Listing("Dramatiq (Redis)", "dramatiq", "redis"),
    "huey": Listing("Huey (Redis)", "huey", "redis"),
    "bare": Listing("No queue", None, "baseline"),
}


class Contender:
    """What a case may ask of any queue. A `body` is the name of a function in `project.bodies`."""

    stops_gracefully = False  # Otherwise its workers are killed once measured, to save time.

    def prepare(self) -> None:
        """Do whatever set-up `migrate` has not."""

    def worker_commands(self, **options) -> list[list[str]]:
        raise NotImplementedError

    def enqueue_each(self, body: str, numbers: Iterable[int]) -> None:
        """Enqueue with one call a task, taking each number only when it is needed."""
        raise NotImplementedError

    def enqueue_bulk(self, body: str, numbers: range) -> None:
        """Enqueue with one call for them all, if the queue has such a call."""
        self.enqueue_each(body, numbers)

    def count_waiting(self) -> int:
        raise NotImplementedError

    def has_settled(self) -> bool:
        """Whether every outcome is stored. Peers are taken at their word."""
        return True
