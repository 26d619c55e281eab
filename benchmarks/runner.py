"""Runs the rounds of a case: every entry once, then every entry again."""

import itertools
import json
import shlex
import sys
import time
from dataclasses import dataclass, field

from benchmarks import probe
from benchmarks.case import Case, Entry, Figures
from benchmarks.contenders import CONTENDERS
from benchmarks.environment import PYTHON, ROOT
from benchmarks.report import setup
from benchmarks.results import Row, rounded
from benchmarks.services import Services
from tests.processes import Process


@dataclass
class Runner:
    services: Services
    scale: float = 1
    wrapper: str = ""  # A command to run each trial under, such as a profiler.
    keep: bool = False
    numbers: itertools.count = field(default_factory=itertools.count)

    def run(self, case: Case, entries: list[Entry], rounds: int) -> list[Row]:
        rows = [Row(each.contender, self.scaled(each.size), each.options) for each in entries]
        databases: dict[int, tuple[str, dict]] = {}
        for round_number in range(rounds):
            # Every other round runs backwards, so that a drift of the machine favours nobody.
            for index, row in list(enumerate(rows))[:: -1 if round_number % 2 else 1]:
                if index not in databases:
                    name = f"trial_{next(self.numbers)}"
                    databases[index] = name, self.services.create_database(case.database, name)
                self.run_trial(case, row, databases[index][1])
                if not case.reuses_database or round_number == rounds - 1:
                    name, _ = databases.pop(index)
                    if not self.keep:
                        self.services.drop_database(case.database, name)
        return rows

    def scaled(self, size: int) -> int:
        return max(2, round(size * self.scale))

    def run_trial(self, case: Case, row: Row, database: dict) -> None:
        began = time.monotonic()
        label = " ".join(filter(None, [case.name, row.contender, setup(row), f"N={row.size:,}"]))
        print(f"{label}: ", end="", file=sys.stderr, flush=True)
        figures, log = self.measure(case, row, database)
        if figures is None:
            row.failures += 1
            print("FAILED", *log.splitlines()[-40:], sep="\n    ", file=sys.stderr)
            return
        row.samples.append(figures)
        shown = ", ".join(f"{rounded(value)} {name}" for name, value in figures.items())
        kept = f", kept in {database['NAME']}" if self.keep else ""
        print(f"{shown} [{time.monotonic() - began:.1f} s{kept}]", file=sys.stderr)

    def measure(self, case: Case, row: Row, database: dict) -> tuple[Figures | None, str]:
        folder = self.services.folder / f"run_{next(self.numbers)}"
        folder.mkdir()
        ledger, output = folder / "ledger", folder / "figures.json"
        probe.create(ledger)
        variables = {
            "PYTHONPATH": str(ROOT),
            "DJANGO_SETTINGS_MODULE": case.settings,
            "BENCH_CONTENDER": row.contender,
            "BENCH_CASE_MODULE": case.measure.__module__,
            "BENCH_DATABASE": json.dumps(database),
            "BENCH_LEDGER": str(ledger),
        }
        if CONTENDERS[row.contender].needs_redis:
            variables["BENCH_REDIS_URL"] = self.services.empty_redis()
        order = {"case": case.name, "size": row.size, "options": row.options, "output": str(output)}
        command = [*shlex.split(self.wrapper), PYTHON, "-m", "benchmarks.trial", json.dumps(order)]
        with Process(command, folder / "log", env=variables) as trial:
            trial.wait(timeout=None)
        if self.keep:
            lines = (f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
            (folder / "env.sh").write_text("".join(lines))
        else:
            ledger.unlink()
        return (json.loads(output.read_text()) if output.exists() else None), trial.log
