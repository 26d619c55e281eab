"""The run's Celery app. It names its broker itself, so that it can never reach another."""

from celery import Celery

app = Celery("chaos", broker="bgtasks://", backend="bgtasks://")
