"""Settings of the example site. The environment, or a `.env` file beside manage.py, sets them."""

from pathlib import Path

import django
import environ

BASE_DIR = Path(__file__).resolve().parent

env = environ.Env()
env.read_env(BASE_DIR.parent / ".env")

# The SQLite database, sent mail, reports and the watched folder.
DATA_DIR = Path(env.str("DATA_DIR", str(BASE_DIR / "var"))).resolve()
INBOX_DIR = DATA_DIR / "inbox"
INBOX_DIR.mkdir(parents=True, exist_ok=True)
MEDIA_ROOT = DATA_DIR / "media"
MAIL_DIR = DATA_DIR / "mail"

# The outside service that the export talks to: `manage.py run_catalogue`.
CATALOGUE_URL = env.str("CATALOGUE_URL", "http://127.0.0.1:8001")

BGTASKS = {
    "PROCESSES": env.int("WORKER_PROCESSES", 1),
    "THREADS": env.int("WORKER_THREADS", 8),
    "ASYNC_TASKS": env.int("WORKER_ASYNC_TASKS", 100),
    "GRACE": env.float("WORKER_GRACE", 2),
    "DEAD_AFTER": env.float("WORKER_DEAD_AFTER", 15),
}

SQLITE = {"ENGINE": "django.db.backends.sqlite3", "NAME": DATA_DIR / "db.sqlite3"}
DATABASES = {"default": env.db_url() if env.str("DATABASE_URL", "") else SQLITE}

DEBUG = env.bool("DEBUG", True)
SECRET_KEY = env.str("SECRET_KEY", "django-insecure-example" if DEBUG else env.NOTSET)
ALLOWED_HOSTS = env.list("ALLOWED_HOSTS", default=["localhost", "127.0.0.1"])

INSTALLED_APPS = [
    "example_project.library",
    "django_bgtasks",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
]

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

ROOT_URLCONF = "example_project.urls"
WSGI_APPLICATION = "example_project.wsgi.application"
STATIC_URL = "static/"
LOGIN_URL = "login"
LOGIN_REDIRECT_URL = "library:home"
TIME_ZONE = env.str("TIME_ZONE", "UTC")
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

DEFAULT_FROM_EMAIL = "library@example.com"
FILE_MAILER = "django.core.mail.backends.filebased.EmailBackend"
if django.VERSION >= (6, 1):
    MAILERS = {"default": {"BACKEND": FILE_MAILER, "OPTIONS": {"file_path": MAIL_DIR}}}
else:
    EMAIL_BACKEND, EMAIL_FILE_PATH = FILE_MAILER, MAIL_DIR

# Live pages poll every second, and a line for each request would drown out the worker's log.
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "loggers": {"django.server": {"level": "WARNING", "propagate": True}},
}
