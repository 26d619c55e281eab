"""Turns results into Markdown, for the terminal and for the docs."""

import math
from pathlib import Path

from benchmarks import chart, targets
from benchmarks.case import GROUPS, Case
from benchmarks.contenders import CONTENDERS
from benchmarks.environment import ROOT
from benchmarks.results import Result, Row, rounded

PAGE = ROOT / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
TABLES = ROOT / "benchmarks" / "README.md"
BEGIN = "<!-- python -m benchmarks writes the {} from here -->"
END = "<!-- python -m benchmarks writes up to here -->"
DAY = 86_400


def table(headings: list[str], lines: list[list[str]]) -> str:
    rule = ["---"] * len(headings)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headings, rule, *lines])


def setup(row: Row) -> str:
    words = [
        name.replace("_", " ") + ("" if value is True else f" {value}")
        for name, value in row.options.items()
    ]
    return ", ".join(words)


def cell(row: Row, figure: str) -> str:
    if not row.samples:
        return "failed"
    values = row.values(figure)
    spread = f" ({rounded(min(values))} to {rounded(max(values))})" if len(values) > 1 else ""
    failures = f", {row.failures} failed" if row.failures else ""
    return rounded(row.median(figure)) + spread + failures


def case_table(result: Result) -> str:
    figures = next((list(row.samples[0]) for row in result.measured()), ["result"])
    columns = {
        "Queue": [CONTENDERS[row.contender].title for row in result.rows],
        "Set-up": [setup(row) or "plain" for row in result.rows],
        "N": [f"{row.size:,}" for row in result.rows],
        **{figure: [cell(row, figure) for row in result.rows] for figure in figures},
    }
    if {row.contender for row in result.rows} == {"bgtasks"}:
        del columns["Queue"]
    if not any(row.options for row in result.rows):
        del columns["Set-up"]
    return table(list(columns), [list(line) for line in zip(*columns.values(), strict=True)])


def target_table(results: dict[str, Result]) -> str:
    lines = [
        [target.title, rounded(value), target.verdict(value)]
        for target, value in targets.measured(results)
    ]
    return table(["Target", "Measured", "Goal"], lines) if lines else ""


def conditions(results: list[Result]) -> str:
    dates = sorted({result.date for result in results})
    machines = sorted({result.hardware for result in results})
    software = {f"{name} {each}": None for one in results for name, each in one.versions.items()}
    return (
        f"Measured on {', '.join(dates)}, on {' and '.join(machines)}, with {', '.join(software)}."
    )


def ratio_table(results: dict[str, Result]) -> str:
    ratios = [
        [target.title, rounded(value)]
        for target, value in targets.measured(results)
        if target.against
    ]
    return table(["Work", "Times as fast"], ratios)


def sizing_table(result: Result) -> str:
    """Scale the cost of a task, as measured at about each rate, to a whole day of them."""
    lines = []
    # A few rows are lost in the first page of each index, so only the most show a row's size.
    stored = max(result.measured(), key=lambda row: row.size).median("stored bytes a task")
    for row in result.measured():
        a_day = 10 ** round(math.log10(row.size * DAY))
        figures = [
            row.median("CPU µs a task") / 1e6 * a_day / DAY,
            row.median("WAL bytes a task") * a_day / 1e9,
            stored * a_day / 1e9,
        ]
        lines.append([f"{a_day:,}", str(row.options["per_call"]), *map(rounded, figures)])
    headings = ["Tasks a day", "Tasks a call", "Cores", "WAL, GB a day", "GB for each day kept"]
    return table(headings, lines)


def replace_part(page: Path, name: str, parts: list[str]) -> None:
    begin = BEGIN.format(name)
    before, rest = page.read_text().split(begin)
    _, after = rest.split(END, 1)
    page.write_text("\n\n".join([before + begin, *parts, END + after]))


def write_docs(cases: list[Case], results: dict[str, Result]) -> None:
    measured = [(case, results[case.name]) for case in cases if case.name in results]
    if not measured:
        return
    parts = [conditions([result for _, result in measured])]
    for group, heading in GROUPS.items():
        if members := [(case, result) for case, result in measured if case.group == group]:
            parts.append(f"### {heading}")
            for case, result in members:
                parts += [f"**{case.title}** (`{case.name}`)", case_table(result)]
    replace_part(TABLES, "tables", parts)
    replace_part(PAGE, "ratios", [ratio_table(results)])
    if "sizing" in results:
        replace_part(PAGE, "sizes", [sizing_table(results["sizing"])])
    if charted := [(case, result) for case, result in measured if case.charted]:
        CHART.write_text(chart.draw(charted))
