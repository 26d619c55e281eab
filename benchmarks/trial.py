"""One measurement of one entry, in a process of its own with Django set up for the contender."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

import django
import psutil
from django.core.management import call_command

from benchmarks import probe
from benchmarks.case import CASES
from benchmarks.contenders import Contender

PATIENCE = 60  # Seconds without progress after which a trial fails.


class Trial:
    def __init__(self, contender: str, size: int, options: dict):
        self.contender = contender
        self.queue: Contender = import_module(f"benchmarks.contenders.{contender}").contender
        self.size = size
        self.options = options
        self._workers: list[subprocess.Popen] = []

    @contextmanager
    def workers(self, copies: int = 1, **options) -> Iterator[None]:
        """Run the contender's own worker command, `copies` times over."""
        commands = self.queue.worker_commands(**options) * copies
        self._workers = [subprocess.Popen(command) for command in commands]
        try:
            yield
        finally:
            self._stop_workers()

    def worker_processes(self) -> list[psutil.Process]:
        """The worker commands that still run, and all their descendants."""
        alive = [psutil.Process(each.pid) for each in self._workers if each.poll() is None]
        return alive + [child for parent in alive for child in parent.children(recursive=True)]

    def wait_until(self, condition: Callable[[], object], what: str, timeout=PATIENCE) -> None:
        deadline = time.monotonic() + timeout
        while not condition():
            if any(worker.poll() for worker in self._workers):
                raise RuntimeError(f"A worker failed while the trial waited for {what}.")
            if time.monotonic() > deadline:
                raise TimeoutError(f"Waited {timeout} s for {what}.")
            time.sleep(0.05)

    def wait_for_tasks(self, count: int, first: int = 0) -> list[float]:
        """Return when each of these numbered tasks ran, once every one has run exactly once."""
        numbers = range(first, first + count)
        while (missing := probe.first_unmarked(range(first, numbers.stop))) is not None:
            first = missing
            awaited = range(missing, missing + 1)
            self.wait_until(lambda r=awaited: probe.first_unmarked(r) is None, f"task {missing}")
        return probe.read(numbers)

    def drain(self, count: int, first: int = 0, **options) -> float:
        """Start workers on the tasks that wait. Return how many they ran a second."""
        with self.workers(**options):
            self.wait_for_tasks(count, first)
            self.wait_until(self.queue.has_settled, "every outcome to be recorded")
        # Read again, to catch a late repeat.
        return probe.rate(probe.read(range(first, first + count)))

    def _stop_workers(self) -> None:
        processes = self.worker_processes()
        if self.queue.stops_gracefully:
            for worker in self._workers:
                worker.send_signal(signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    worker.wait(timeout=5)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for worker in self._workers:
            worker.wait()
        self._workers = []


def main() -> None:
    order = json.loads(sys.argv[1])
    django.setup()
    call_command("migrate", run_syncdb=True, verbosity=0)
    import_module(os.environ["BENCH_CASE_MODULE"])
    trial = Trial(os.environ["BENCH_CONTENDER"], order["size"], order["options"])
    trial.queue.prepare()
    figures = CASES[order["case"]].measure(trial)
    Path(order["output"]).write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
