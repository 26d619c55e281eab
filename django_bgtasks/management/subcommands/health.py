"""Defines the `health` subcommand, for container probes."""

import socket
from argparse import ArgumentParser
from collections.abc import Sequence
from concurrent.futures import Future
from threading import Thread
from typing import NamedTuple

from django.db import Error as DatabaseError
from django.db import connections
from django.db.models import QuerySet

from django_bgtasks.conf import settings
from django_bgtasks.management.database import describe_error
from django_bgtasks.management.subcommands.base import Subcommand, failure
from django_bgtasks.management.terminal import pluralized
from django_bgtasks.models import Task
from django_bgtasks.presentation import formatting, health, serializers
from django_bgtasks.presentation.health import WorkerStatus
from django_bgtasks.presentation.serializers import TaskSummary
from django_bgtasks.scheduling import times
from django_bgtasks.store.reports import overview
from django_bgtasks.store.reports.overview import WorkerState

_MAX_STUCK = 100


class Report(NamedTuple):
    """Holds the result of a check. It is healthy if there are no problems."""

    problems: list[str]
    workers: Sequence[WorkerState] = ()
    stuck: Sequence[TaskSummary] = ()


class Health(Subcommand):
    """Checks the workers of a host, and gives the answer as its exit code."""

    help = "Exit 0 if this host has a live worker and none is stalled, else 1. List stuck tasks."

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        hosts = parser.add_mutually_exclusive_group()
        hosts.add_argument("--host", metavar="NAME", help="Check this host instead.")
        hosts.add_argument("--any-host", action="store_true", help="Check all hosts together.")
        parser.add_argument(
            "--fail-on-stuck", action="store_true", help="Also exit 1 if a task is stuck."
        )
        parser.add_argument(
            "--timeout",
            default="10",
            metavar="SECONDS",
            help="How long to wait for the database. Default: 10.",
        )

    def run(self) -> None:
        timeout = self.clean("--timeout", self.args.timeout, times.duration).total_seconds()
        # The check runs in a thread, as a query on a dead connection may never return.
        future: Future[Report] = Future()
        Thread(target=self._check_in_thread, args=[future], daemon=True).start()
        try:
            problems, workers, stuck = future.result(timeout)
        except TimeoutError:
            problems, workers, stuck = Report([f"The database did not answer in {timeout:g} s."])

        self.terminal.json(
            {
                "healthy": not problems,
                "problems": problems,
                "workers": [serializers.worker(state) for state in workers],
                "stuck": stuck,
            }
        )
        for task in stuck:
            self.terminal.say(describe_stuck(task))
        if problems:
            raise failure(" ".join(problems))
        alive = pluralized(health.count_alive(workers), "worker")
        self.terminal.say(f"Healthy: {alive} with a recent heartbeat.")

    def _check_in_thread(self, future: Future[Report]) -> None:
        try:
            try:
                report = self._check()
            except DatabaseError as error:
                report = Report([describe_error(error)])
            connections.close_all()
            future.set_result(report)
        except BaseException as error:
            future.set_exception(error)

    def _check(self) -> Report:
        host = socket.gethostname() if self.args.host is None else self.args.host.strip()
        workers = [
            state
            for state in overview.workers()
            if self.args.any_host or state.process.hostname.casefold() == host.casefold()
        ]
        ids = [state.process.pk for state in workers]
        stuck = stuck_tasks(overview.stuck().filter(worker_id__in=ids))
        where = "any host" if self.args.any_host else repr(host)
        problems = []
        if not workers:
            problems.append(f"No worker is registered on {where}.")
        # One live worker is enough: a restarted container leaves stale rows until they are reaped.
        elif not health.count_alive(workers):
            silence = formatting.duration(min(state.silent_for for state in workers))
            problems.append(f"No worker on {where} has had a heartbeat for {silence}.")
        problems += [
            f"Worker {state.process} cannot record outcomes or claim tasks. "
            "The database may be out of connections; the worker's log has the error."
            for state in health.with_status(workers, WorkerStatus.STALLED)
        ]
        if stuck and self.args.fail_on_stuck:
            problems.append(f"Stuck: {pluralized(len(stuck))}.")
        return Report(problems, workers, stuck)


def stuck_tasks(tasks: QuerySet[Task]) -> list[TaskSummary]:
    return [serializers.summary(task) for task in tasks[:_MAX_STUCK]]


def describe_stuck(task: TaskSummary) -> str:
    duration = formatting.duration(settings.STUCK_AFTER)
    return f"Stuck: {task.name} #{task.id} has made no progress for {duration}."
