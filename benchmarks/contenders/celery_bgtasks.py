"""Celery's tasks on this queue. The worker runs as Celery's settings ask, as prefork would."""

from benchmarks.contenders import MANAGE
from benchmarks.contenders.bgtasks import Bgtasks
from benchmarks.contenders.celery import CeleryOnRedis


class CeleryOnBgtasks(CeleryOnRedis):
    stops_gracefully = True
    count_waiting = Bgtasks.count_waiting
    has_settled = Bgtasks.has_settled

    def worker_commands(self, processes):
        return [[*MANAGE, "run_bgtasks", f"--processes={processes}"]]


contender = CeleryOnBgtasks()
