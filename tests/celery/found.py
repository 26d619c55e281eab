"""Tasks that only Celery's `autodiscover_tasks()` imports."""

from celery import shared_task


@shared_task
def discovered():
    return "found"
