"""Reads and writes the rows that a retry resumes from. Only the claim's holder can write them.

It uses no model: `current_task()` must work before the apps load, and the ORM would take longer to
build these statements than they take to run.
"""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from django_bgtasks.db import queue_dialect
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.dialect import Dialect
from django_bgtasks.db.routines import Routine
from django_bgtasks.db.sql import batches, execute, fetch, marks
from django_bgtasks.db.transactions import for_update, transactional
from django_bgtasks.exceptions import ClaimLost
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.store.calls import StoredOptions

# The name of the row of `task.checkpoint()`. Those of steps and loops end in a digest.
MAIN = "checkpoint"
# The bytes of a value that is read before it is asked for.
_LONGEST_SHORT = 500


class Entry(NamedTuple):
    """Holds one row to store: the checkpoint, a step's result, or a loop's place or keys."""

    name: str
    value: str
    # Groups the places of the loops of one name in one part of the task, which are read together.
    scope: str = ""


class Setbacks(NamedTuple):
    """Holds what counts against the task's retries and against the crash limit."""

    failures: int = 0
    crashes: int = 0


class Held(NamedTuple):
    """Holds the columns of a task that an attempt has locked."""

    id: int
    counts: Setbacks
    terms: str | None


def read(task_id: int, name: str) -> str | None:
    sql = "SELECT value FROM bgtasks_checkpoint WHERE task_id = %s AND name = %s"
    return next((value for (value,) in fetch(sql, [task_id, name])), None)


def read_short(task_id: int, limit: int) -> dict[str, str | None]:
    """Return up to `limit` of a task's rows by name, with None in place of each long value."""
    return dict(fetch(read_routine(queue_dialect()).statement(), {"task": task_id, "limit": limit}))


@lru_cache(maxsize=4)
def read_routine(dialect: Dialect) -> Routine:
    is_short = f"{dialect.byte_length_sql('value')} <= {_LONGEST_SHORT}"
    sql = f"""
        SELECT name, CASE WHEN {is_short} THEN value END
        FROM bgtasks_checkpoint WHERE task_id = %(task)s ORDER BY name LIMIT %(limit)s"""
    parameters = {"task": "bigint", "limit": "integer"}
    return Routine("read_checkpoints", sql, parameters, ["varchar", "text"])


def read_group(task_id: int, group: str) -> dict[str, str]:
    sql = "SELECT name, value FROM bgtasks_checkpoint WHERE task_id = %s AND scope = %s"
    return dict(fetch(sql, [task_id, group]))


def read_old_places(task_id: int) -> dict[str, str]:
    """Return the loop places that 0.1 stored. They are JSON objects, and later ones are lists."""
    sql = """
        SELECT name, value FROM bgtasks_checkpoint
        WHERE task_id = %s AND scope <> '' AND value LIKE %s"""
    return dict(fetch(sql, [task_id, "{%"]))


def setbacks(task_id: int) -> Setbacks:
    rows = fetch("SELECT failures, crashes FROM bgtasks_task WHERE id = %s", [task_id])
    return Setbacks(*next(iter(rows), ()))


def write(
    attempt: Attempt, entries: Collection[Entry], obsolete: Collection[str], counts: Setbacks | None
) -> None:
    """Store `entries`, drop the `obsolete` names, and set the task's counts if they are given."""
    if len(entries) == 1 and not obsolete and queue_connection().get_autocommit():
        [entry] = entries
        if entry.name != MAIN and _write_in_one_statement(attempt, entry, counts):
            return
    _write_in_transaction(attempt, entries, obsolete, counts)


def _write_in_one_statement(attempt: Attempt, entry: Entry, counts: Setbacks | None) -> bool:
    """Store a row with one statement, if the claim holds and the counts need no change."""
    params = {"task": attempt.id, "token": attempt.claim.token, **entry._asdict()}
    params |= dict.fromkeys(Setbacks._fields) if counts is None else counts._asdict()
    return execute(write_routine(queue_dialect()).statement(), params) > 0


@lru_cache(maxsize=4)
def write_routine(dialect: Dialect) -> Routine:
    source = f"""
        SELECT id, %(name)s, %(value)s, %(scope)s, {dialect.now_sql()} FROM bgtasks_task
        WHERE id = %(task)s AND claim = %(token)s AND failures = coalesce(%(failures)s, failures)
            AND crashes = coalesce(%(crashes)s, crashes) {for_update()}"""
    sql = f"{_upsert_sql(dialect, source)} {'RETURNING id' if dialect.has_batch_statements else ''}"
    numbers = dict.fromkeys(["task", "token", *Setbacks._fields], "bigint")
    texts = dict.fromkeys(Entry._fields, "text")
    return Routine("write_checkpoint", sql, numbers | texts, ["bigint"])


@transactional
def _write_in_transaction(
    attempt: Attempt, entries: Collection[Entry], obsolete: Collection[str], counts: Setbacks | None
) -> None:
    write_held(hold(attempt), entries, obsolete, counts)


def hold(attempt: Attempt) -> Held:
    """Lock the attempt's task, which keeps the claim good until the commit."""
    queue_dialect().set_keepalives(queue_connection())
    sql = f"SELECT claim, failures, crashes, terms FROM bgtasks_task WHERE id = %s {for_update()}"
    for token, failures, crashes, terms in fetch(sql, [attempt.id]):
        if token == attempt.claim.token:
            return Held(attempt.id, Setbacks(failures, crashes), terms)
    raise claim_lost(attempt)


def claim_lost(attempt: Attempt) -> ClaimLost:
    return ClaimLost(f"Task {attempt.id} now belongs to another attempt, so nothing was saved.")


def write_held(
    task: Held, entries: Collection[Entry], obsolete: Collection[str], counts: Setbacks | None
) -> None:
    """Do what `write` does, in the transaction that holds the task."""
    counts, terms = counts or task.counts, task.terms
    if any(entry.name == MAIN for entry in entries):
        terms = replace(StoredOptions.decode(terms), has_checkpoint=True).encode()
    if (counts, terms) != (task.counts, task.terms):
        sql = "UPDATE bgtasks_task SET failures = %s, crashes = %s, terms = %s WHERE id = %s"
        execute(sql, [*counts, terms, task.id])
    for names in batches(obsolete):
        sql = f"DELETE FROM bgtasks_checkpoint WHERE task_id = %s AND name IN ({marks(names)})"
        execute(sql, [task.id, *names])
    write_many([(task.id, entry) for entry in entries])


def write_many(entries: Collection[tuple[int, Entry]]) -> None:
    """Store each entry for the task with that id, which the caller has locked."""
    if entries:
        now = queue_dialect().now_sql()
        rows = ", ".join(f"({task_id:d}, %s, %s, %s, {now})" for task_id, _ in entries)
        params = [value for _, entry in entries for value in entry]
        execute(_upsert_sql(queue_dialect(), f"VALUES {rows}"), params)


def _upsert_sql(dialect: Dialect, source: str) -> str:
    return f"""
        INSERT INTO bgtasks_checkpoint (task_id, name, value, scope, updated_at) {source}
        {dialect.upsert_sql(["task_id", "name"], ["value", "updated_at"])}"""
