"""Celery on Redis, set up for many short tasks: deep prefetch, no results, no rate limits.

Its other brokers use the same app and the same tasks.
"""

import django
from celery import Celery
from django.conf import settings
from redis import Redis

from benchmarks.contenders import PYTHON, Contender

django.setup()  # Its worker is not a management command.

from benchmarks.project import bodies  # noqa: E402

app = Celery()
app.config_from_object("django.conf:settings", namespace="CELERY")
app.conf.task_ignore_result = True
app.conf.worker_prefetch_multiplier = 128
app.conf.worker_disable_rate_limits = True
app.conf["CELERY_DB_REUSE_MAX"] = 1_000_000  # Else it reconnects to the database for each task.
TASKS = {name: app.task(getattr(bodies, name), name=name) for name in ("noop", "insert")}
TASKS["late_noop"] = app.task(bodies.noop, name="late_noop", acks_late=True)


@app.task(name="count_on", ignore_result=False)
def count_on(number):
    bodies.noop(number)
    return number + 1


@app.task(name="total", ignore_result=False)
def total(numbers):
    bodies.noop(len(numbers))
    return sum(numbers)


class CeleryOnRedis(Contender):
    def worker_commands(self, processes=1, pool="solo"):
        command = [*PYTHON, "celery", "--quiet", f"--app={__name__}", "worker", f"--pool={pool}"]
        command += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        if pool == "prefork":
            return [[*command, f"--concurrency={processes}"]]
        return [[*command, "--concurrency=1", f"--hostname=w{n}"] for n in range(processes)]

    def enqueue_each(self, body, numbers):
        task = TASKS[body]
        with app.producer_or_acquire() as producer:
            for number in numbers:
                task.apply_async((number,), producer=producer)

    def count_waiting(self):
        return Redis.from_url(settings.REDIS_URL).llen(app.conf.task_default_queue)


contender = CeleryOnRedis()
