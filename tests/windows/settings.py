import os

SECRET_KEY = "smoke test"
INSTALLED_APPS = ["django_bgtasks", "tests.windows"]
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["BGTASKS_TEST_SQLITE"]}
}
BGTASKS = {"RECOVERY_DELAY": 0}
