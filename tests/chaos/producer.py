"""Enqueues a steady mix of tasks through every fault, and writes down what it was promised."""

import itertools
import random
import threading
import time
from contextlib import suppress

from django import db
from django.db import transaction

from django_bgtasks import enqueue_many
from django_bgtasks.models import Task
from tests.chaos import CONCURRENCY, STARTS_A_SECOND, tasks
from tests.ledger import record

SINGLES = {
    tasks.plain: 56,
    tasks.coroutine: 20,
    tasks.atomic: 18,
    tasks.retrying: 4,
    tasks.resuming: 2,
}
# Calls of these may share a task.
MERGED = ("unique", "debounced")
KEYS = 3
MOST_READY = 500
ROLLED_BACK_SHARE = 0.05


class Batch:
    """The tasks of one transaction."""

    def __init__(self, numbers):
        self.numbers = numbers
        self.entries = []

    def add(self, kinds, *arguments, **options):
        """Enqueue a task of each of these kinds, and return their ids."""
        numbered = [(kind, next(self.numbers)) for kind in kinds]
        ids = enqueue_many(kind.using(**options).prepare(n, *arguments) for kind, n in numbered)
        parents = options.get("depends_on", [])
        self.entries += [
            {"kind": kind.__name__, "number": number, "id": task_id, "parents": parents}
            for (kind, number), task_id in zip(numbered, ids, strict=True)
        ]
        return ids

    def delay(self, kinds):
        """Send a Celery task of each of these kinds."""
        for kind in kinds:
            number = next(self.numbers)
            task_id = Task.objects.for_ref(kind.delay(number).id).get().pk
            self.entries += [
                {"kind": kind.__name__, "number": number, "id": task_id, "parents": []}
            ]


class Producer:
    def __init__(self, seed, tasks_a_second):
        self.chance = random.Random(seed)
        self.tasks_a_second = tasks_a_second
        self.committed = 0
        self._numbers = itertools.count()
        # The last task of the last workflow, on which the next one depends.
        self._tail = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._stopping.set()
        self._thread.join()

    @property
    def is_running(self):
        return self._thread.is_alive()

    def enqueue(self, fill, *, roll_back=False):
        """Call `fill(batch)` in a transaction. Return the batch if that surely committed."""
        batch, fate, open_until = Batch(self._numbers), "rolled back", None
        with suppress(db.OperationalError, db.InterfaceError):
            with transaction.atomic():
                fill(batch)
                transaction.set_rollback(roll_back)
                if not roll_back:
                    fate, open_until = "in doubt", time.time()
            fate = "rolled back" if roll_back else "committed"
        record("batch", fate=fate, open_until=open_until, tasks=batch.entries)
        if fate != "committed":
            db.connection.close()
            return None
        self.committed += sum(entry["kind"] not in MERGED for entry in batch.entries)
        return batch

    def _run(self):
        while not self._stopping.is_set():
            began = time.monotonic()
            batch = self.enqueue(self._mix, roll_back=self.chance.random() < ROLLED_BACK_SHARE)
            pause = 0.1
            if batch and batch.entries:
                self._tail = [batch.entries[-1]["id"]] if self.chance.random() < 0.7 else []
                pause = len(batch.entries) / self.tasks_a_second
            self._stopping.wait(began + pause - time.monotonic())
        db.connection.close()

    def _mix(self, batch):
        # A slow machine gets fewer tasks, rather than a backlog for after the last fault.
        if Task.objects.filter(status="ready").count() > MOST_READY:
            return
        chance = self.chance

        def some(count):
            return chance.choices(list(SINGLES), list(SINGLES.values()), k=count)

        batch.add(some(100), priority=chance.randint(0, 1))
        batch.add(some(20), fair_key=f"customer {chance.randrange(KEYS)}")
        batch.add(some(5), run_after=chance.uniform(0.1, 2))
        batch.add([tasks.unique] * 3, chance.randrange(KEYS), run_after=chance.choice([0, 1]))
        batch.add([tasks.debounced] * 2, chance.randrange(KEYS))
        # In bursts above the limit, so that it has something to hold back.
        if chance.random() < 0.5:
            kinds = [tasks.concurrent, tasks.sharing] * 2 * CONCURRENCY
            fair_key = chance.choice([None, None, "customer 0", "customer 1"])
            batch.add(kinds, chance.randrange(KEYS), fair_key=fair_key)
        if chance.random() < 0.3:
            batch.add([tasks.rated] * (STARTS_A_SECOND + 4), chance.randrange(KEYS))
        receivers = batch.add([tasks.waiting] * 3)
        Task.objects.filter(pk__in=receivers).send("paid", "early")
        batch.add([tasks.sending], receivers, run_after=chance.choice([0, 0.1, 1]))
        batch.delay([tasks.celery_once, tasks.celery_late] * 5)
        root = batch.add(some(1), depends_on=self._tail)
        batch.add(some(1), depends_on=batch.add(some(6), depends_on=root))
