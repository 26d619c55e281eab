"""Does the work of Celery Beat with the queue's own schedules."""
