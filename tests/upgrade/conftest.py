"""Runs the project in `shop/` on the released package, taken from git, and on this one."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from secrets import token_hex

import pytest

from tests.processes import ROOT, Process
from tests.servers import find_program

RELEASED = "b492cfc70a3174367f037c7e17974c838a1f968c"
SERVE = """
import django, sys
django.setup()
from tests.upgrade.shop.steps import serve
serve(sys.stdin)
"""


@pytest.fixture(scope="session")
def released_package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    command = [find_program("git"), "archive", RELEASED, "django_bgtasks"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("This copy lacks the released commit. Run `git fetch --unshallow`.")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    return folder


class Version(ExitStack):
    """One version of the package. Its processes find it in their working directory."""

    def __init__(self, package_folder, database, log_folder):
        super().__init__()
        self.log_folder, self._site = log_folder, None
        env = {
            "DJANGO_SETTINGS_MODULE": "tests.upgrade.shop.settings",
            "SHOP_DATABASE": json.dumps(database),
            "PYTHONPATH": f"{package_folder}{os.pathsep}{ROOT}",
        }
        self._options = {"cwd": package_folder, "env": os.environ | env}

    def start(self, *arguments):
        """Start a management command. Its log is shown if the test fails."""
        command = [sys.executable, "-m", "django", *arguments]
        log_path = self.log_folder / f"{token_hex(4)}.log"
        process = self.enter_context(Process(command, log_path, **self._options))
        self.callback(lambda: print(process.log))
        return process

    def migrate(self):
        assert self.start("migrate", "--run-syncdb").wait() == 0

    def call(self, name):
        """Call a function of `shop/steps.py` in a site process that stays up."""
        if self._site is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            site = subprocess.Popen([sys.executable, "-c", SERVE], **pipes, **self._options)
            self._site = self.enter_context(site)
        print(name, file=self._site.stdin, flush=True)
        return json.loads(self._site.stdout.readline())


@pytest.fixture
def database(database_server, tmp_path):
    if database_server is None:
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "shop.sqlite3")}
    database_server.create_database(name := f"shop_{token_hex(4)}")
    return database_server.database(name)


@pytest.fixture
def old(released_package, database, ledger, tmp_path):
    with Version(released_package, database, tmp_path) as version:
        version.migrate()
        assert version.call("package_folder") == str(released_package)
        yield version


@pytest.fixture
def new(database, ledger, tmp_path):
    with Version(ROOT, database, tmp_path) as version:
        yield version
