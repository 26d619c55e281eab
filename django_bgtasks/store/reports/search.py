"""Matches tasks by what someone typed into a search box. It never looks at their arguments."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime

from django.db.models import F, OuterRef, Q, Subquery, Value
from django.db.models.functions import Lower
from django.db.models.lookups import Contains, IRegex

from django_bgtasks.db import queue_dialect
from django_bgtasks.db.sql import among, batches
from django_bgtasks.models import Task, TaskError
from django_bgtasks.validators import LARGEST_ID

# Takes a task's name, its payload and some text. Returns the text without the task's secrets.
Redact = Callable[[str, str, str], str]

_COLUMNS = ("name", "title", "ref", "error_type")
_TIMES = ("created_at", "started_at", "finished_at")
# Few, as each task's payload is read.
_CHECKED_AT_ONCE = 100


@dataclass(frozen=True)
class Search:
    """Each word must be a task's id, or in its name, title, reference or last error."""

    text: str
    # Without it, error messages are not searched, as they may hold secrets.
    redact: Redact | None = None
    # If the text is a date or a time: a task that was created, began or ended then matches too.
    span: tuple[datetime, datetime] | None = None

    @property
    def task_id(self) -> int | None:
        """Return the id that the text ends with, as in "7", "#7" or "Monthly report #7"."""
        return _as_id(self.text.rpartition(" ")[2])

    def as_q(self) -> Q:
        """Match the tasks, and also those that `false_matches` will find among them."""
        q = Q()
        for word in self.text.split():
            has_word = containing(word, _COLUMNS)
            if task_id := _as_id(word):
                has_word |= Q(id=task_id)
            if self.redact:
                has_word |= Q(error_type__isnull=False) & containing(word, [last_message()])
            q &= has_word
        return q | self._in_span()

    def true_matches(self, ids: list[int]) -> list[int]:
        false = set(self.false_matches(ids))
        return [task_id for task_id in ids if task_id not in false]

    def false_matches(self, ids: Iterable[int]) -> Iterator[int]:
        """Yield those of the matches that have a word only inside a secret, in their last error.

        To list them would reveal the secret, letter by letter.
        """
        if self.redact is None:
            return
        for batch in batches(ids, _CHECKED_AT_ONCE):
            tasks = Task.rows.filter(pk__in=among(batch), error_type__isnull=False)
            tasks = tasks.exclude(self._in_span())
            rows = tasks.values_list("id", "payload", last_message(), *_COLUMNS)
            for task_id, payload, message, name, *others in rows:
                texts = [name, *others, self.redact(name, payload, message or "")]
                shown = " ".join(filter(None, texts)).lower()
                if not all(w in shown or _as_id(w) == task_id for w in self.text.lower().split()):
                    yield task_id

    def _in_span(self) -> Q:
        if self.span is None:
            return Q()
        start, end = self.span
        during = (Q((f"{column}__gte", start), (f"{column}__lt", end)) for column in _TIMES)
        return Q(*during, _connector=Q.OR)


def last_message() -> Subquery:
    """Return an expression for the message of a task's last error."""
    errors = TaskError.objects.filter(task=OuterRef("pk")).order_by("-id")
    return Subquery(errors.values("message")[:1])


def containing(text: str, columns: Iterable[str | Subquery]) -> Q:
    """Match the rows that have `text` in any of `columns`, whatever its case."""
    values = [F(column) if isinstance(column, str) else column for column in columns]
    if queue_dialect().folds_only_ascii and not text.isascii():
        # SQLite's regular expressions are matched by Python, which knows the case of any letter.
        return Q(*(IRegex(value, re.escape(text)) for value in values), _connector=Q.OR)
    # On MySQL these columns compare as bytes, so `icontains` would mind the case.
    return Q(*(Contains(Lower(value), Lower(Value(text))) for value in values), _connector=Q.OR)


def _as_id(word: str) -> int | None:
    match = re.fullmatch(r"#?([0-9]{1,19})", word)
    return int(match[1]) if match and int(match[1]) <= LARGEST_ID else None
