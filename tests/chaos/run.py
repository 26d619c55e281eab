"""One run on a cluster that is up: enqueue and strike, let the workers finish, then audit."""

import itertools
import random
import re
import time
from collections import Counter, defaultdict
from signal import SIGTERM

from django.core.management import call_command
from django.db import connection

from django_bgtasks.models import Task, TaskError
from django_bgtasks.store.celery import aborts
from tests.chaos.audit import Audit, Row
from tests.chaos.faults import Faults
from tests.chaos.history import History
from tests.chaos.models import Effect
from tests.chaos.producer import Producer

WORKERS = 3
# How long the queue may stand still before what is left counts as stuck.
STANDSTILL = 60
# What a worker logs when the fault is in its own code, not in the database or a task.
OWN_ERROR = re.compile(r".*(failed, and will try again|Housekeeping failed|could not run).*")


def run(cluster, ledger, options):
    """Print the audit, and return what broke each promise."""
    began = time.monotonic()
    call_command("migrate", run_syncdb=True, verbosity=0)
    for _ in range(WORKERS):
        cluster.add_host({"CHAOS_BREAK_FENCING": "yes"} if options.break_fencing else {})
    for host in cluster.hosts:
        host.supervisor.wait_for_log("Worker started")
    with Producer(options.seed, options.pace) as producer:
        faults = Faults(cluster, producer, options.dead_after, options.seed)
        for count, name in enumerate(shuffled_rounds(options.faults, options.seed)):
            assert producer.is_running
            if count >= len(options.faults) and producer.committed >= options.tasks:
                break
            print(f"{time.monotonic() - began:5.0f} s {producer.committed:7,} tasks  {name}")
            faults.strike(name)
            time.sleep(faults.chance.uniform(0.2, 1.5))
    wait_until_finished(STANDSTILL + 2 * options.dead_after)
    for host in cluster.hosts:
        assert host.supervisor.running, f"The supervisor of host {host.number} has died."
        host.supervisor.signal(SIGTERM)
    for host in cluster.hosts:
        host.supervisor.wait()

    history = History(ledger.entries())
    audit = Audit(history, read_rows(), Effect.objects.values_list("number", flat=True))
    broken = audit.broken_promises()
    broken["errors in the worker's own code"] = [
        found[0] for host in cluster.hosts for found in OWN_ERROR.finditer(host.supervisor.log)
    ]
    struck = Counter(each.name for each in history.events["fault"])
    print(f"\n{struck.total()} faults in {time.monotonic() - began:.0f} s: {dict(struck)}\n")
    for title, count in audit.allowances().items():
        print(f"{count:9,}  {title}")
    if delays := [f"{seconds:.1f}" for _, seconds in history.resumptions()]:
        print("\nSeconds from each new leader to a start on each host:", *delays)
    print("\nMust be 0:")
    for title, cases in broken.items():
        print(f"{len(cases):9,}  {title}", *cases[:5], sep="\n             ")
    return broken


def shuffled_rounds(names, seed):
    chance = random.Random(seed)
    return itertools.chain.from_iterable(
        chance.sample(names, len(names)) for _ in itertools.count()
    )


def wait_until_finished(patience):
    connection.close()
    fewest, give_up_at = float("inf"), float("inf")
    while (left := Task.objects.filter(finished_at=None).count()) and time.monotonic() < give_up_at:
        if left < fewest:
            fewest, give_up_at = left, time.monotonic() + patience
        time.sleep(0.5)


def read_rows():
    crashes = defaultdict(list)
    for error in TaskError.objects.filter(type="WorkerCrashed"):
        crashes[error.task_id].append(error.message)
    return [
        Row(
            id=task.id,
            number=task.args[0],
            kind=task.name.rpartition(".")[2],
            status=task.status,
            attempts=task.attempts,
            result=task.result,
            crashes=tuple(crashes[task.id]),
            error=task.error_type,
        )
        for task in Task.objects.exclude(name=aborts.REPORTER).iterator()
    ]
