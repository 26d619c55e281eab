"""Run the test project's management commands as real processes, on the test's databases."""

import itertools
import pickle
import subprocess
import sys

from django.conf import settings as current_settings
from django.db import connections

from tests.processes import ROOT, Process
from tests.waiting import DEADLINE

DJANGO = (sys.executable, "-m", "django")


class Commands:
    """Every method takes these overrides for the new process:

    bgtasks:  keys to lay over the test's own `settings.BGTASKS`
    database: keys to lay over the default database, such as `{"PORT": proxy.port}`
    settings: any other settings, each replaced whole
    env:      environment variables

    A management command is forked from `template`, if there is one and no `env` is given.
    """

    def __init__(self, directory, base_environment, template=None):
        self.directory = directory
        self.base_environment = base_environment
        self.template = template
        self.started = []
        self._numbers = itertools.count(1)

    def environment(self, *, bgtasks=None, database=None, settings=None, env=None):
        """Return the environment in which any program is this Django project."""
        databases = {alias: dict(connections[alias].settings_dict) for alias in connections}
        databases["default"].update(database or {})
        overrides = {
            "DATABASES": databases,
            "BGTASKS": {**getattr(current_settings, "BGTASKS", {}), **(bgtasks or {})},
            **(settings or {}),
        }
        path = self.directory / f"settings-{next(self._numbers)}.pickle"
        path.write_bytes(pickle.dumps(overrides))
        return {**self.base_environment, "BGTASKS_TEST_SETTINGS": str(path), **(env or {})}

    def start_program(self, *command, popen=subprocess.Popen, **overrides):
        """Start any program, and return its `Process`."""
        log_path = self.directory / f"process-{next(self._numbers)}.log"
        process = Process(command, log_path, env=self.environment(**overrides), popen=popen)
        self.started.append(process)
        return process

    def start(self, *arguments, **overrides):
        """Start a management command, and return its `Process`."""
        return self.start_program(*DJANGO, *arguments, popen=self._popen(overrides), **overrides)

    def run(self, *arguments, input="", **overrides):
        """Run a management command to its end, and return the `CompletedProcess`."""
        with self._popen(overrides)(
            [*DJANGO, *map(str, arguments)],
            env=self.environment(**overrides),
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                output = process.communicate(input, DEADLINE)
            finally:
                process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, *output)

    def _popen(self, overrides):
        # Python reads variables of its own, such as PYTHONPATH, only as it starts.
        return self.template.popen if self.template and "env" not in overrides else subprocess.Popen

    def close(self):
        for process in self.started:
            process.kill_all()
