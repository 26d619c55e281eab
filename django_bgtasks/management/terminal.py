"""Prints tables, JSON and progress. Control characters in a task's text are escaped."""

import json
import time
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

import msgspec
from django.core.management.base import OutputWrapper
from django.utils import timezone

_MAX_CELL_WIDTH = 60
# Seconds between reports of progress, on a screen and in a log.
_SCREEN_INTERVAL, _LOG_INTERVAL = 0.2, 5.0


def escape(text: str) -> str:
    """Replace control characters, which could change the terminal, with escape sequences."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def pluralized(count: int, noun: str = "task") -> str:
    """Return text such as "1 task" or "1,200 tasks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Terminal:
    """Writes results to standard output, and notes and progress to standard error."""

    def __init__(
        self, stdout: OutputWrapper, stderr: OutputWrapper, *, as_json: bool, verbosity: int
    ) -> None:
        self._stdout, self._stderr = stdout, stderr
        self.as_json = as_json
        self._is_quiet = verbosity == 0
        self._reported_at = time.monotonic()
        self._progress_width = 0

    def json(self, value: object) -> None:
        """Print `value`, under `--json` only."""
        if self.as_json:
            self._write(self._stdout, json.dumps(msgspec.to_builtins(value), indent=2))

    def line(self, text: str = "") -> None:
        """Print a line for people. Like the tables below, it is left out under `--json`."""
        if not self.as_json:
            self._write(self._stdout, escape(text))

    def say(self, text: str) -> None:
        """Print a line that says what was done, unless the verbosity is 0."""
        if not self._is_quiet:
            self.line(text)

    def note(self, text: str) -> None:
        """Print a remark to standard error, unless the verbosity is 0."""
        if not self._is_quiet:
            self._write(self._stderr, escape(text))

    def block(self, heading: str, text: str) -> None:
        """Print a heading with indented text below it."""
        self.line()
        self.line(heading)
        for line in text.rstrip("\n").split("\n"):
            self.line(f"  {line.rstrip().expandtabs(4)}")

    def pairs(self, pairs: Iterable[tuple[str, object]]) -> None:
        """Print labels and values in two columns, without the empty values."""
        shown = [(label, _cell(value)) for label, value in pairs if value not in (None, "")]
        width = max(len(label) for label, _ in shown)
        for label, value in shown:
            self.line(f"{label:{width}}  {value}")

    def table(self, rows: Sequence[Mapping[str, object]]) -> None:
        """Print rows whose keys are the headings. A leading ">" aligns a column to the right."""
        if self.as_json:
            return
        headings = rows[0].keys()
        cells = [[heading.removeprefix(">").upper() for heading in headings]]
        cells += [[_shorten(_cell(value)) for value in row.values()] for row in rows]
        widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            padded = []
            for heading, width, cell in zip(headings, widths, row, strict=True):
                gap = " " * (width - _width(cell))
                padded.append(gap + cell if heading.startswith(">") else cell + gap)
            self.line("  ".join(padded).rstrip())

    def progress(self, text: str) -> None:
        """Report on long work: in place on a screen, and now and then in a log."""
        is_screen = self._stderr.isatty()
        pause = _SCREEN_INTERVAL if is_screen else _LOG_INTERVAL
        if self._is_quiet or time.monotonic() - self._reported_at < pause:
            return
        self._reported_at = time.monotonic()
        self._write(self._stderr, escape(text), ending="\r" if is_screen else "\n")
        self._stderr.flush()
        self._progress_width = _width(text) if is_screen else 0

    def clear_progress(self) -> None:
        if self._progress_width:
            self._stderr.write(" " * self._progress_width, style_func=str, ending="\r")
            self._stderr.flush()
            self._progress_width = 0

    def _write(self, stream: OutputWrapper, text: str, ending: str = "\n") -> None:
        self.clear_progress()
        encoding = getattr(stream, "encoding", None) or "utf-8"
        writable = text.encode(encoding, "backslashreplace").decode(encoding)
        stream.write(writable, style_func=str, ending=ending)


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value.astimezone(timezone.get_default_timezone()):%Y-%m-%d %H:%M:%S %Z}"
    return "-" if value is None else escape(str(value))


def _shorten(text: str) -> str:
    """Truncate in the middle, as the end of a dotted path matters most."""
    half = _MAX_CELL_WIDTH // 2
    return text if len(text) <= _MAX_CELL_WIDTH else f"{text[: half - 3]}...{text[-half:]}"


def _width(text: str) -> int:
    """Return how many columns of the terminal `text` takes."""
    if text.isascii():
        return len(text)
    spacing = [each for each in text if not unicodedata.combining(each)]
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in spacing)
