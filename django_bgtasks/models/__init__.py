"""Defines the queue's tables. A model's methods are short calls into the store."""

from django_bgtasks.models.action_record import ActionRecord
from django_bgtasks.models.blocking import (
    AdmissionRequest,
    Dependency,
    LastTurn,
    Limit,
    LimitStart,
    Turn,
)
from django_bgtasks.models.history import Checkpoint, Progress, TaskError
from django_bgtasks.models.queue import Queue
from django_bgtasks.models.release import Release
from django_bgtasks.models.schedule import Schedule
from django_bgtasks.models.tally import Tally
from django_bgtasks.models.task import Task
from django_bgtasks.models.waits import Message, Wait
from django_bgtasks.models.worker import WorkerProcess

__all__ = [
    "ActionRecord",
    "AdmissionRequest",
    "Checkpoint",
    "Dependency",
    "LastTurn",
    "Limit",
    "LimitStart",
    "Message",
    "Progress",
    "Queue",
    "Release",
    "Schedule",
    "Tally",
    "Task",
    "TaskError",
    "Turn",
    "Wait",
    "WorkerProcess",
]
