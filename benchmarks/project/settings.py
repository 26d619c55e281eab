"""The same settings for every contender, plus the few lines that each one's docs ask for."""

import json
import os

CONTENDER = os.environ.get("BENCH_CONTENDER", "bgtasks")
REDIS_URL = os.environ.get("BENCH_REDIS_URL")
DATABASE = json.loads(os.environ.get("BENCH_DATABASE", '{"ENGINE": "django.db.backends.sqlite3"}'))

SECRET_KEY = "benchmarks"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": {"CONN_MAX_AGE": None, **DATABASE}}
INSTALLED_APPS = ["benchmarks.project"]

match CONTENDER:
    case "bgtasks":
        INSTALLED_APPS += ["django_bgtasks"]
        BGTASKS = {"IMPORTS": ["benchmarks.contenders.bgtasks"]}
        if case_module := os.environ.get("BENCH_CASE_MODULE"):
            BGTASKS["IMPORTS"].append(case_module)
    case "celery":
        CELERY_BROKER_URL = REDIS_URL
    case "celery_pgmq":
        CELERY_BROKER_URL = "pgmq://{USER}@{HOST}:{PORT}/{NAME}".format(**DATABASE)
        CELERY_BROKER_TRANSPORT_OPTIONS = {"init_extension": False}
    case "celery_bgtasks":
        INSTALLED_APPS += ["django_bgtasks"]
        CELERY_BROKER_URL = "bgtasks://"
    case "procrastinate":
        INSTALLED_APPS += ["procrastinate.contrib.django"]
        PROCRASTINATE_IMPORT_PATHS = ["benchmarks.contenders.procrastinate"]
    case "tasks_bgtasks":
        INSTALLED_APPS += ["django_bgtasks"]
        TASKS = {"default": {"BACKEND": "django_bgtasks.backend.Backend"}}
    case "tasks_db":
        INSTALLED_APPS += ["django_tasks_db"]
        TASKS = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}}
    case "ox":
        INSTALLED_APPS += ["django_ox"]
        TASKS = {"default": {"BACKEND": "django_ox.backend.OxBackend"}}
    case "huey":
        INSTALLED_APPS += ["huey.contrib.djhuey"]
        HUEY = {"name": "benchmarks", "results": False, "connection": {"url": REDIS_URL}}
    case "huey_sqlite":
        INSTALLED_APPS += ["huey.contrib.djhuey"]
        HUEY = {
            "huey_class": "huey.SqliteHuey",
            "name": "benchmarks",
            "results": False,
            "filename": DATABASE["NAME"],
            "fsync": True,
        }
