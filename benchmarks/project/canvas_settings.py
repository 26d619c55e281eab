"""The benchmarks' settings, with the result back end that Celery's canvas needs."""

from benchmarks.project.settings import *  # noqa: F403
from benchmarks.project.settings import REDIS_URL

CELERY_RESULT_BACKEND = REDIS_URL or "bgtasks://"
# For PGMQ. By default it waits a second between reads, which would be all that a chain measures.
CELERY_BROKER_TRANSPORT_OPTIONS = {
    "init_extension": False,
    "wait_time_seconds": 0,
    "polling_interval": 0.005,
}
