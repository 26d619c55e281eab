"""The rows. Their methods are short calls into the store."""

from django_bgtasks.models.blocking import Dependency, Limit, LimitNudge, LimitStart
from django_bgtasks.models.history import Checkpoint, Progress, TaskError
from django_bgtasks.models.queue import Queue
from django_bgtasks.models.release import Release
from django_bgtasks.models.schedule import Schedule
from django_bgtasks.models.tally import Tally
from django_bgtasks.models.task import Task
from django_bgtasks.models.worker import WorkerProcess

__all__ = [
    "Checkpoint",
    "Dependency",
    "Limit",
    "LimitNudge",
    "LimitStart",
    "Progress",
    "Queue",
    "Release",
    "Schedule",
    "Tally",
    "Task",
    "TaskError",
    "WorkerProcess",
]
