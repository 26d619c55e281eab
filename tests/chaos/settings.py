"""The chaos run's project. Only the time until a silent worker counts as dead is not a default."""

import json
import os

SECRET_KEY = "only for tests"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["django_bgtasks", "tests.chaos"]
DATABASES = {"default": json.loads(os.environ["CHAOS_DATABASE"])}
CELERY_BROKER_URL = "bgtasks://"
# The queue's own defaults, which Celery's would otherwise replace.
BGTASKS = {"PROCESSES": 1, "THREADS": 8, "DEAD_AFTER": float(os.environ["CHAOS_DEAD_AFTER"])}

if os.environ.get("CHAOS_BREAK_FENCING"):
    BGTASKS["IMPORTS"] = ["tests.chaos.broken_fencing"]
