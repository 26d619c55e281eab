import os
from itertools import count

from celery import Celery
from celery.beat import BeatLazyFunc
from celery.schedules import crontab, schedule

from tests.ledger import record

app = Celery("beat_project")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.conf.task_routes = {"report": {"queue": "reports"}}


class Moody(schedule):
    """Stands for a schedule with rules of its own, such as `solar`."""


@app.task(name="report", bind=True)
def report(self, kind, number=None):
    request = self.request
    queue = request.delivery_info["routing_key"]
    record(kind, number=number, id=request.id, queue=queue, headers=request.headers)


app.conf.beat_schedule = {
    "often": {
        "task": "report",
        "schedule": 0.2,
        "args": ["often"],
        "kwargs": {"number": BeatLazyFunc(next, count())},
        "options": {"headers": {"team": "sales"}, "expires": 3600},
    },
    "first-monday": {
        "task": "report",
        "schedule": crontab(0, 9, day_of_week="mon", day_of_month="1-7"),
        "args": ["monthly"],
        "options": {"queue": "slow"},
    },
    "unsendable": {"task": "report", "schedule": 86400, "args": [1, 2, 3]},
    "moody": {"task": "report", "schedule": Moody(0.5), "args": ["moody"]},
}
# `celery beat` would not start with this one.
if not os.environ.get("WITHOUT_MISTAKES"):
    app.conf.beat_schedule["misspelt"] = {"task": "report", "schedule": 86400, "arg": []}


@app.on_after_finalize.connect
def add_entries(sender, **kwargs):
    sender.add_periodic_task(86400, report.s("added", list(range(100))))
