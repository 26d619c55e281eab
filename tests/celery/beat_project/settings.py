import os

from tests.settings import *  # noqa: F403

INSTALLED_APPS = ["django_bgtasks", "tests.celery.beat_project"]
ROOT_URLCONF = None
MIDDLEWARE = []
CELERY_BROKER_URL = "bgtasks://"
CELERY_TIMEZONE = "Asia/Tokyo"
CELERY_WORKER_CONCURRENCY = 1

if os.environ.get("WITH_DJANGO_CELERY_BEAT"):
    INSTALLED_APPS += ["django_celery_beat"]
    MIGRATION_MODULES = {"django_celery_beat": None}
