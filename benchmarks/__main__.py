"""Measure this queue beside its peers, on private servers.

A case that is run in full is recorded in results.json, README.md and docs/performance.md.
A run that is cut down by --contenders, --rounds, --scale or --wrap is only printed.
"""

import argparse
import os
import signal
import sys
import tempfile
from datetime import date
from pathlib import Path

import django

from benchmarks import environment, report, results
from benchmarks.case import GROUPS, Alternative, Case, Entry, discover
from benchmarks.contenders import CONTENDERS
from benchmarks.results import Result
from benchmarks.runner import Runner
from benchmarks.services import PROGRAMS, Services
from tests.servers import NotInstalled, find_program


def names_among(known):
    def parse(text: str) -> list[str]:
        names = [name.strip().lower() for name in text.split(",")]
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    return parse


def positive(kind):
    def number(text: str):
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above zero")
        return value

    return number


def parse_arguments(cases: list[Case]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    known = [*GROUPS, *(case.name for case in cases)]
    add("--cases", type=names_among(known), default=list(GROUPS), help="cases or groups, by commas")
    add("--contenders", type=names_among(CONTENDERS), help=", ".join(CONTENDERS))
    add("--rounds", type=positive(int), help="instead of each case's own number")
    add("--scale", type=positive(float), default=1, help="multiplies the work of every entry")
    add("--all-setups", action="store_true", help="also run the peers' slower set-ups")
    add("--record", action="store_true", help="record a run even though it is cut down")
    add("--python", help="rebuild the contenders' environment on this interpreter")
    add("--wrap", default="", metavar="COMMAND", help="run each trial under this, to profile it")
    add("--keep", action="store_true", help="keep servers, databases and logs until Ctrl-C")
    add("--list", action="store_true", help="list the cases")
    add("--report", action="store_true", help="only rewrite the docs from the recorded results")
    return parser.parse_args()


def choose_entries(case: Case, arguments) -> list[Entry]:
    chosen = []
    for entry in case.entries:
        listing = CONTENDERS[entry.contender]
        if entry.contender not in (arguments.contenders or CONTENDERS):
            continue
        if isinstance(entry, Alternative) and not arguments.all_setups:
            continue
        if not listing.needs_redis or is_installed(case, find_program, "redis-server"):
            chosen.append(entry)
    return chosen


def is_installed(case: Case, locate, *arguments) -> bool:
    try:
        return bool(locate(*arguments))
    except NotInstalled as error:
        print(f"{case.name}: left out what cannot run: {error}.", file=sys.stderr)
        return False


def versions(entries: list[Entry], packages: dict[str, str], services: Services) -> dict[str, str]:
    peers = filter(None, (CONTENDERS[entry.contender].package for entry in entries))
    base = {name: packages[name.lower()] for name in ("Python", "Django", "psycopg", "SQLite")}
    return base | services.versions | {name: packages[name] for name in peers}


def run(cases: list[Case], arguments: argparse.Namespace, services: Services) -> dict[str, Result]:
    chosen = [
        case
        for case in cases
        if {case.name, case.group} & set(arguments.cases)
        and (case.database == "sqlite" or is_installed(case, PROGRAMS[case.database].locate))
    ]
    packages = environment.build(arguments.python, any(c.database == "mariadb" for c in chosen))
    runner = Runner(services, arguments.scale, arguments.wrap, arguments.keep)
    measured = {}
    for case in chosen:
        if not (entries := choose_entries(case, arguments)):
            continue
        rounds = arguments.rounds or case.rounds
        rows = runner.run(case, entries, rounds)
        software = versions(entries, packages, services)
        result = measured[case.name] = Result(
            str(date.today()), environment.hardware(), software, rows
        )
        print(f"\n{case.title}\n\n{report.case_table(result)}\n", flush=True)
        cut_down = arguments.contenders or arguments.wrap or arguments.scale < 1
        is_whole = not cut_down and rounds >= case.rounds and all(row.samples for row in rows)
        if is_whole or arguments.record:
            results.store(case.name, result)
            report.write_docs(cases, results.load())
    return measured


def main() -> int:
    os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.project.settings"
    django.setup()
    cases = discover()
    arguments = parse_arguments(cases)
    if arguments.list:
        print(*(f"{each.group:8} {each.name:16} {each.title}" for each in cases), sep="\n")
        return 0
    if arguments.report:
        report.write_docs(cases, results.load())
        print(report.target_table(results.load()))
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    with (
        tempfile.TemporaryDirectory(prefix="bgtasks-benchmarks-") as folder,
        Services(Path(folder)) as services,
    ):
        measured = run(cases, arguments, services)
        print(report.target_table(measured), flush=True)
        if arguments.keep:
            print(f"Each trial's log and env.sh are under {folder}. Ctrl-C ends.", flush=True)
            signal.pause()
    failed = any(row.failures for result in measured.values() for row in result.rows)
    return 1 if failed or not measured else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
