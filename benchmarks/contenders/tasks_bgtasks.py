"""This queue as a backend of Django's Tasks framework, which has no bulk call."""

from django.db import transaction

from benchmarks.contenders.bgtasks import Bgtasks
from benchmarks.contenders.django_tasks import TasksBackend


class TasksBgtasks(TasksBackend, Bgtasks):
    def enqueue_bulk(self, body, numbers):
        with transaction.atomic():
            self.enqueue_each(body, numbers)


contender = TasksBgtasks()
