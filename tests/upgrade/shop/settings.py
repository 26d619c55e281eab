import json
import os

SECRET_KEY = "only for tests"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["django_bgtasks", "tests.upgrade.shop"]
DATABASES = {"default": json.loads(os.environ["SHOP_DATABASE"])}
BGTASKS = {
    "DEAD_AFTER": 2,
    "MIDDLEWARE": ["django_bgtasks.middleware.LocaleMiddleware"],
    "SCHEDULES": {
        "tokyo": {
            "task_name": "tests.upgrade.shop.tasks.echo",
            "args": ["declared in the settings"],
            "cron": "0 9 29 2 *",
            "timezone": "Asia/Tokyo",
        },
    },
}
