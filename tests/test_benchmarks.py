"""The benchmark's own checks and arithmetic. Nothing here is timed."""

from xml.etree import ElementTree

import pytest

from benchmarks import probe, report, targets
from benchmarks.case import Case
from benchmarks.results import Result, Row

pytestmark = pytest.mark.once


def result(figure, *rows):
    made = [Row(name, 100, {}, [{figure: value} for value in values]) for name, *values in rows]
    return Result("2030-01-01", "a machine", {"Python": "3"}, made)


def ratios(**results):
    return [value for target, value in targets.measured(results) if target.against]


def test_a_lost_or_repeated_task_fails_the_trial():
    for number in (0, 1, 3, 3):
        probe.mark(number)

    assert len(probe.read(range(2))) == 2
    assert probe.first_unmarked(range(4)) == 2
    with pytest.raises(AssertionError, match="1 never ran and 1 ran more than once"):
        probe.read(range(4))


def test_a_ratio_is_taken_against_the_best_peer_and_never_the_baseline():
    rows = [("bgtasks", 50, 60, 900), ("pgqueuer", 10), ("pgqueuer", 20), ("bare", 80), ("ox",)]

    assert ratios(bulk=result("tasks/s", *rows)) == [3]


def test_a_shorter_time_gives_a_greater_ratio():
    latency = result("median ms", ("bgtasks", 2), ("pgqueuer", 3), ("ox", 8), ("huey", 1))
    latency.rows[0].samples[0]["p99 ms"] = 4

    assert ratios(latency=latency) == [pytest.approx(1.5)]


def test_a_days_cost_is_that_of_one_task_times_the_tasks():
    costs = {"CPU µs a task": 864, "WAL bytes a task": 2000, "stored bytes a task": 300}
    measured = Result("", "", {}, [Row("bgtasks", 1200, {"per_call": 1}, [costs])])

    assert report.sizing_table(measured).endswith("| 100,000,000 | 1 | 1 | 200 | 30 |")


def test_a_report_replaces_only_the_marked_part_of_the_page(tmp_path, monkeypatch):
    page, chart = tmp_path / "page.md", tmp_path / "page.svg"
    parts = [f"{report.BEGIN.format(name)}\nstale\n{report.END}" for name in ("ratios", "tables")]
    page.write_text("\n".join(["before", *parts, "after\n"]))
    monkeypatch.setattr(report, "PAGE", page)
    monkeypatch.setattr(report, "TABLES", page)
    monkeypatch.setattr(report, "CHART", chart)
    case = Case("bulk", "Bulk & more", [], measure=dict, charted=True)

    report.write_docs([case], {"bulk": result("tasks/s", ("bgtasks", 1234, 2000, 3000), ("ox",))})

    text = page.read_text()
    assert text.startswith("before\n")
    assert text.endswith("\nafter\n")
    assert "stale" not in text
    assert "| django-bgtasks | 100 | 2,000 (1,230 to 3,000) |\n| django-ox | 100 | failed |" in text
    assert "Bulk & more" in "".join(ElementTree.parse(chart).getroot().itertext())
