"""A project whose Celery app has a `beat_schedule`."""
