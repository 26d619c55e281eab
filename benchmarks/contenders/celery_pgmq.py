"""Celery on its own PostgreSQL broker, PGMQ. The results of a canvas go to Redis."""

from django.db import connection
from pgmq import install_pgmq_from_sql

from benchmarks.contenders.celery import CeleryOnRedis, app


class CeleryOnPgmq(CeleryOnRedis):
    def prepare(self):
        install_pgmq_from_sql(dsn=app.conf.broker_url.replace("pgmq", "postgresql", 1))

    def count_waiting(self):
        with connection.cursor() as cursor:
            cursor.execute("SELECT queue_length FROM pgmq.metrics('celery')")
            return cursor.fetchone()[0]


contender = CeleryOnPgmq()
