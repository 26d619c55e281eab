"""Run the suite on each database, side by side, and say which were left out.

Arguments that are not listed here go to pytest.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.processes import PYTHONPATH, ROOT
from tests.servers import SERVERS, NotInstalled

DATABASES = ["sqlite", *SERVERS]
VERDICTS = {pytest.ExitCode.OK: "passed", pytest.ExitCode.NO_TESTS_COLLECTED: "no tests"}


def run_suite(database, pytest_arguments, passes):
    """Return pytest's exit code and the seconds taken. Among others, a pass prints at its end."""
    # More than the cores, as many tests mostly wait.
    processes = min(max(2, 2 * (os.cpu_count() or 1) // passes), 8)
    # SQLite's pass also has the tests that need no server.
    processes += database == "sqlite"
    # A file stays in one process, so that its site, browser or wheel is set up once.
    parallel = [f"--numprocesses={processes}", "--dist=loadfile"]
    started = time.monotonic()
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", f"--db={database}", *parallel, *pytest_arguments],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": PYTHONPATH},
        stdout=subprocess.PIPE if passes > 1 else None,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if run.stdout:
        print(f"\nOn {database}:\n{run.stdout}", end="", flush=True)
    return run.returncode, time.monotonic() - started


def missing_servers():
    reasons = {}
    for database, server in SERVERS.items():
        try:
            server.locate()
        except NotInstalled as reason:
            reasons[database] = reason
    return reasons


def main():
    parser = argparse.ArgumentParser("python -m tests", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--db",
        action="append",
        choices=DATABASES,
        help="Test on this database, which must be installed. By default, on all that are.",
    )
    options, pytest_arguments = parser.parse_known_args()
    left_out = {} if options.db else missing_servers()
    databases = [each for each in options.db or DATABASES if each not in left_out]

    print(f"Testing on {', '.join(databases)}.", flush=True)
    with ThreadPoolExecutor(len(databases)) as threads:
        runs = list(
            threads.map(lambda each: run_suite(each, pytest_arguments, len(databases)), databases)
        )

    print()
    for database, (code, seconds) in zip(databases, runs, strict=True):
        print(f"{database:<10}{VERDICTS.get(code, 'FAILED')} in {seconds:.0f} s")
    for database, reason in left_out.items():
        print(f"{database:<10}left out: {reason}")
    exit_codes = {code for code, _ in runs} - {pytest.ExitCode.NO_TESTS_COLLECTED}
    return 0 if exit_codes == {pytest.ExitCode.OK} else 1


if __name__ == "__main__":
    sys.exit(main())
