"""Real processes that a test can watch, signal and count on being gone afterwards."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL, SIGSTOP, SIGTERM

import psutil

from django_bgtasks.worker.supervisor import template
from tests import forking
from tests.waiting import DEADLINE, wait_until

ROOT = Path(__file__).resolve().parent.parent
STARTUP = ROOT / "tests" / "startup"
PYTHONPATH = f"{ROOT}{os.pathsep}{STARTUP}"


def is_alive(process):
    """Whether a `psutil.Process` or a pid still runs. One that nobody has reaped yet does not."""
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Process:
    """A command in a process group of its own, with stdout and stderr in one log file."""

    def __init__(self, command, log_path, *, env=None, cwd=ROOT, popen=subprocess.Popen, **options):
        self.log_path = Path(log_path)
        with self.log_path.open("ab") as log:
            self.popen = popen(
                [str(part) for part in command],
                env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )
        self.pid = self.popen.pid
        self._process = psutil.Process(self.pid)
        self._seen_descendants = set()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill_all()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def running(self):
        return self.popen.poll() is None

    def wait_for_log(self, pattern, timeout=DEADLINE):
        """Wait until the log matches a regular expression, and return the match."""
        wait_until(lambda: re.search(pattern, self.log) or not self.running, timeout)
        match = re.search(pattern, self.log)
        assert match, f"Exited with {self.popen.returncode} before {pattern!r}:\n{self.log}"
        return match

    def descendants(self):
        """Return every living process under this one, as `psutil.Process` objects."""
        with suppress(psutil.NoSuchProcess):
            found = list(filter(is_alive, self._process.children(recursive=True)))
            self._seen_descendants.update(found)
            return found
        return []

    def children(self):
        """Return the living direct children, oldest first, less any template."""
        found = []
        for process in self.descendants():
            with suppress(psutil.NoSuchProcess):
                is_template = process.name() in (template.NAME, forking.NAME)
                if process.ppid() == self.pid and not is_template:
                    found.append((process.create_time(), process.pid, process))
        return [process for *_, process in sorted(found)]

    def wait_for_children(self, count=1):
        return wait_until(lambda: len(found := self.children()) >= count and found)

    def survivors(self):
        """Return the descendants ever seen that still run, even if they are orphans by now."""
        self.descendants()
        return list(filter(is_alive, self._seen_descendants))

    def signal(self, number):
        """Signal this process alone."""
        self.descendants()
        self.popen.send_signal(number)

    def signal_group(self, number):
        """Signal its process group, as Ctrl-C in a terminal does."""
        self.descendants()
        os.killpg(self.pid, number)

    def signal_all(self, number):
        """Signal it and every descendant, whatever their group: what befalls a whole host."""
        survivors = self.survivors()
        self.popen.send_signal(number)
        for process in survivors:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def wait(self, timeout=DEADLINE):
        """Wait for it to end, and return its exit code."""
        return self.popen.wait(timeout)

    def stop(self, number=SIGTERM):
        """Ask it to end, and return its exit code."""
        self.signal(number)
        return self.wait()

    def kill_all(self):
        """SIGKILL it and all that it started, and wait until they are gone."""
        if self.running:
            # Frozen first, so that it cannot start a child after they were listed.
            self.popen.send_signal(SIGSTOP)
        self.signal_all(SIGKILL)
        self.wait()
        if not psutil.pid_exists(self.pid):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, SIGKILL)  # Orphans that were never seen.
        wait_until(lambda: not self.survivors())
