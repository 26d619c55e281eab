"""What the backends of Django's Tasks framework have in common."""

from benchmarks.contenders import Contender
from benchmarks.project.framework_tasks import insert, noop

TASKS = {"noop": noop, "insert": insert}
POLL = "--interval=0.01"  # They have no other way to wake, and the default is a second.


class TasksBackend(Contender):
    def enqueue_each(self, body, numbers):
        task = TASKS[body]
        for number in numbers:
            task.enqueue(number)
