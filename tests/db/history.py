"""Middleware that runs each task in a context of django-pghistory."""

import pghistory

from django_bgtasks.middleware import Middleware


class Tracked(Middleware):
    def wrap(self, task, captured):
        return pghistory.context(task=task.id)
