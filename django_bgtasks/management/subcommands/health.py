"""`health`, for container probes."""

import socket
from argparse import ArgumentParser
from concurrent.futures import Future
from threading import Thread

from django.db import Error as DatabaseError
from django.db import connections
from django.db.models import QuerySet

from django_bgtasks.conf import settings
from django_bgtasks.management.subcommands.base import Subcommand, explain, failure
from django_bgtasks.management.terminal import counted, span
from django_bgtasks.models import Task
from django_bgtasks.presentation import serializers
from django_bgtasks.presentation.serializers import TaskSummary
from django_bgtasks.scheduling import times
from django_bgtasks.store.reports import overview
from django_bgtasks.store.reports.overview import WorkerState

_MOST_STUCK = 100

# The workers, their stuck tasks, and what is wrong.
Findings = tuple[list[WorkerState], list[TaskSummary], list[str]]


class Health(Subcommand):
    help = "Exit 0 if this host has a live worker and none is stalled, else 1. Name stuck tasks."

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        hosts = parser.add_mutually_exclusive_group()
        hosts.add_argument("--host", metavar="NAME", help="Check this host instead.")
        hosts.add_argument("--any-host", action="store_true", help="Check all hosts together.")
        parser.add_argument("--fail-on-stuck", action="store_true", help="Exit 1 for those too.")
        parser.add_argument(
            "--timeout", default="10", metavar="SECONDS", help="For the database to answer. (10)"
        )

    def run(self) -> None:
        patience = self.clean("--timeout", self.given.timeout, times.duration).total_seconds()
        # On a thread of its own, as a query on a dead connection may never return.
        answer: Future[Findings] = Future()
        Thread(target=self._answer, args=[answer], daemon=True).start()
        try:
            workers, stuck, problems = answer.result(patience)
        except TimeoutError:
            workers, stuck, problems = [], [], [f"The database did not answer in {patience:g} s."]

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
        alive = counted(sum(state.is_alive for state in workers), "worker")
        self.terminal.say(f"Healthy: {alive} with a fresh heartbeat.")

    def _answer(self, answer: "Future[Findings]") -> None:
        try:
            try:
                findings = self._examine()
            except DatabaseError as error:
                findings = [], [], [explain(error)]
            connections.close_all()
            answer.set_result(findings)
        except BaseException as error:
            answer.set_exception(error)

    def _examine(self) -> Findings:
        host = socket.gethostname() if self.given.host is None else self.given.host.strip()
        workers = [
            state
            for state in overview.workers()
            if self.given.any_host or state.process.hostname.casefold() == host.casefold()
        ]
        ids = [state.process.pk for state in workers]
        stuck = stuck_tasks(overview.stuck().filter(worker_id__in=ids))
        where = "any host" if self.given.any_host else repr(host)
        problems = []
        if not workers:
            problems.append(f"No worker is registered on {where}.")
        # One is enough: a restarted container leaves stale rows until they are reaped.
        elif not any(state.is_alive for state in workers):
            silence = span(min(state.silent_for for state in workers))
            problems.append(f"No worker on {where} has had a heartbeat for {silence}.")
        problems += [
            f"Worker {state.process} cannot record outcomes or claim tasks. "
            "The database may be out of connections; the worker's log has the error."
            for state in workers
            if state.is_alive and state.process.is_stalled
        ]
        if stuck and self.given.fail_on_stuck:
            problems.append(f"Stuck: {counted(len(stuck))}.")
        return workers, stuck, problems


def stuck_tasks(tasks: QuerySet[Task]) -> list[TaskSummary]:
    return [serializers.summary(task) for task in tasks[:_MOST_STUCK]]


def describe_stuck(task: TaskSummary) -> str:
    return f"Stuck: {task.name} #{task.id} has made no progress for {span(settings.STUCK_AFTER)}."
