"""Keeps a worker's most frequent statements in PL/pgSQL functions, which `migrate` creates.

The server keeps the plan of a function's statement, and unlike a prepared statement that is safe
behind a pooler. A function is named for a hash of its statement, so it can never be out of date:
a statement that has no function, as on a test's clock, is sent as it is.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from django.db import ProgrammingError
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.transaction import atomic

from django_bgtasks.db import dialect_of, errors, postgres
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.sql import fetch, fetch_by_index

PREFIX = "bgtasks_routine_"
_LIST = f"""
    SELECT proname, has_function_privilege(oid, 'EXECUTE') FROM pg_proc
    WHERE proname ~ '^{PREFIX}' AND pg_function_is_visible(oid)"""
# With only indexes to choose from, a plan that was made for an empty table suits a full one too.
_SETTINGS = "SET plan_cache_mode = force_generic_plan SET enable_seqscan = off"

# A session's first call takes as long as some ten more save. A worker's private connection lasts
# long enough. Any other has to show that it does, by running the statement this often.
_WORTHWHILE_AFTER = 10

# The functions that each of the driver's connections may call.
_callable: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()


class Installable(Protocol):
    """A function or a procedure, whose name begins with `PREFIX`."""

    @property
    def name(self) -> str: ...

    @property
    def create_sql(self) -> str: ...


@dataclass(frozen=True)
class Routine:
    """A statement that returns rows, with the SQL types of its placeholders and of its columns."""

    # What it does, for whoever reads the server's statistics or logs.
    label: str
    sql: str
    parameters: Mapping[str, str]
    returns: Iterable[str]

    def fetch(self, params: Mapping[str, object]) -> list[Any]:
        """Run the statement on the queue's database, and return its rows."""
        return fetch_by_index(self.statement(), params)

    def statement(self) -> str:
        """Return the call of the function or, where that cannot be called, the statement itself."""
        return self._call if self._is_callable() else self.sql

    @cached_property
    def name(self) -> str:
        return name_of(self.label, self.definition)

    @cached_property
    def definition(self) -> str:
        """What follows the name in CREATE FUNCTION."""
        body = self.sql % {name: f"${n}" for n, name in enumerate(self.parameters, 1)}
        columns = ", ".join(f"column_{n} {kind}" for n, kind in enumerate(self.returns, 1))
        return f"""({", ".join(self.parameters.values())}) RETURNS TABLE ({columns})
            LANGUAGE plpgsql {_SETTINGS} AS $$ BEGIN RETURN QUERY {body}; END $$"""

    @property
    def create_sql(self) -> str:
        return f"CREATE FUNCTION {self.name}{self.definition}"

    @cached_property
    def _call(self) -> str:
        return f"SELECT * FROM {self.name}({', '.join(f'%({name})s' for name in self.parameters)})"

    def _is_callable(self) -> bool:
        db = queue_connection()
        return (postgres.is_tuned(db) or self._is_frequent_on(db)) and self.name in callable_on(db)

    def _is_frequent_on(self, db: BaseDatabaseWrapper) -> bool:
        # Whoever counts or inspects queries must see the same ones each time.
        if not dialect_of(db).has_batch_statements or db.connection is None or db.queries_logged:
            return False
        times = self._times_run[db.connection] = self._times_run.get(db.connection, 0) + 1
        return times > _WORTHWHILE_AFTER

    @cached_property
    def _times_run(self) -> WeakKeyDictionary[object, int]:
        return WeakKeyDictionary()


def name_of(label: str, definition: str) -> str:
    return f"{PREFIX}{label}_{sha256(definition.encode()).hexdigest()[:16]}"


def callable_on(db: BaseDatabaseWrapper) -> set[str]:
    """Return the names that the queue's connection may call. It asks once for each session."""
    if db.connection is None or (names := _callable.get(db.connection)) is None:
        names = {name for name, is_allowed in fetch(_LIST) if is_allowed}
        _callable[db.connection] = names
    return names


def install(db: BaseDatabaseWrapper, routines: Iterable[Installable]) -> None:
    """Create the functions that are missing. Older ones stay, as older workers may be running.

    Once the task table is gone, remove them all. A role that may not do so does without.
    """
    with db.cursor() as cursor:
        cursor.execute(_LIST)
        installed = dict(cursor.fetchall())
        cursor.execute("SELECT to_regclass('bgtasks_task') IS NOT NULL")
        if cursor.fetchone()[0]:
            statements = [each.create_sql for each in routines if each.name not in installed]
        else:
            statements = [f"DROP ROUTINE {db.ops.quote_name(name)}" for name in installed]
        for statement in statements:
            try:
                with atomic(db.alias):
                    cursor.execute(statement)
            except ProgrammingError as error:
                if not errors.is_not_allowed(error):
                    raise
