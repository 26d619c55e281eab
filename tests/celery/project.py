"""A Celery app and its tasks, written as a project that knows nothing of this queue would."""

import os
import signal
import sys
import time

from celery import Celery, Task, group, signals
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded
from django.conf import settings
from django.db import connection, transaction

from tests.ledger import PATH_VARIABLE, record, wait_for

app = Celery("project", set_as_current=False)
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks(["tests.celery"], related_name="found")
if not hasattr(settings, "CELERY_BROKER_URL"):
    # In pytest's process, other tests must meet neither these tasks nor Celery's default broker.
    app.conf.broker_url = "memory://"


@app.task
def add(x, y):
    return x + y


@app.task(acks_late=True)
def add_late(x, y):
    return x + y


@app.task
def echo(value=None, password=None):
    return value


@app.task
def total(numbers):
    return sum(numbers)


@app.task
def note(*args):
    record("noted", args=args)


@app.task
def on_error(request, error, traceback):
    record("error callback", id=request.id, error=type(error).__name__)


@app.task
def fail(*args):
    raise ValueError("no good")


@app.task
def fail_until_mended(value):
    if not wait_for("mended", count=0):
        raise ValueError("not yet")
    return value


@app.task(bind=True)
def describe(self):
    names = ("id", "retries", "headers", "delivery_info", "root_id", "hostname", "called_directly")
    return {name: getattr(self.request, name) for name in names}


@app.task(bind=True, max_retries=2)
def retry_in_transaction(self, succeed_at, countdown=0):
    if self.request.retries == succeed_at:
        return self.request.retries
    with transaction.atomic():
        raise self.retry(exc=KeyError("again"), countdown=countdown)


@app.task(autoretry_for=(KeyError,), max_retries=1, default_retry_delay=0)
def autoretry():
    raise KeyError("always")


@app.task(bind=True)
def replace_in_transaction(self, x):
    with transaction.atomic():
        return self.replace(add.s(x, 1) | add.s(10))


@app.task(bind=True)
def fan_out(self, count):
    return self.replace(group(add.s(n, n) for n in range(count)))


@app.task(bind=True)
def join_chord(self, x):
    self.add_to_chord(add.s(x, 100))
    return x


@app.task(bind=True)
def ignore(self):
    self.update_state(state="PARKED", meta={"why": "later"})
    raise Ignore


@app.task(bind=True, acks_late=True)
def reject(self, requeue):
    if not self.request.delivery_info["redelivered"]:
        raise Reject("not now", requeue=requeue)
    return "redelivered"


@app.task(ignore_result=True)
def unheard():
    return "secret"


class Audited(Task):
    def __call__(self, *args, **kwargs):
        record("call", id=self.request.id)
        return super().__call__(*args, **kwargs)

    def on_success(self, retval, task_id, args, kwargs):
        record("on_success", retval=retval)

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        record("on_failure", error=type(exc).__name__)


@app.task(bind=True, base=Audited)
def audited(self):
    return self.request.id


@app.task(bind=True, base=Audited)
def hold(self, label="held"):
    self.update_state(state="PROGRESS", meta={"done": 1})
    record("started", label=label)
    wait_for("go")
    return label


@app.task(acks_late=True)
def hold_late():
    record("started", label="late")
    wait_for("go")
    return "late"


@app.task
def quick(number):
    record("quick", number=number)


@app.task
def die(how):
    record("dying")
    if how == "exit":
        sys.exit(3)
    os.kill(os.getpid(), signal.SIGKILL)


@app.task(bind=True)
def die_once_stored(self):
    self.backend.on_chord_part_return = lambda *args: die("kill")
    return "long" * 1000


@app.task(soft_time_limit=0.1)
def overrun(in_query=False):
    try:
        if in_query:
            connection.cursor().execute("SELECT pg_sleep(600)")
        while True:
            time.sleep(0.01)
    except SoftTimeLimitExceeded:
        return "cleaned up"


@app.task
def lose_connection():
    connection.cursor().execute("SET idle_session_timeout = 1")
    time.sleep(0.6)
    return "unaware"


@app.task(rate_limit="1/h")
def rated():
    return "ran"


@app.task
def whereabouts():
    connection.ensure_connection()
    return [os.getpid(), id(connection.connection)]


@app.task
def wait_for_another():
    return add.delay(1, 1).get(timeout=30)


def _recorder(name):
    def receiver(sender=None, **kwargs):
        if PATH_VARIABLE in os.environ:
            record("signal", name=name, task=getattr(sender, "name", None))

    getattr(signals, name).connect(receiver, weak=False)


for _name in (
    *("before_task_publish", "after_task_publish", "task_received", "task_prerun", "task_postrun"),
    *("task_success", "task_failure", "task_retry", "task_revoked"),
    *("worker_init", "worker_process_init", "worker_ready", "worker_process_shutdown"),
):
    _recorder(_name)
