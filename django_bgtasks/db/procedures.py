"""Keeps a statement of the site's in a PL/pgSQL procedure, as `routines` does for a worker's.

Unlike a function in a SELECT, a CALL is not planned, and no pooler sends it to a standby.
"""

from collections.abc import Mapping
from weakref import WeakKeyDictionary, WeakSet

from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks.db import routines

# A session's first call takes as long as some fifty more save. By default, Django opens a session
# for each request, so only one that has run the statement this often takes to the procedure.
_WORTHWHILE_AFTER = 100


class Procedure:
    """A statement that returns one row, with the SQL types of its placeholders and columns."""

    def __init__(
        self, label: str, sql: str, parameters: Mapping[str, str], returns: tuple[str, ...]
    ) -> None:
        self.parameters = parameters
        body = sql % {name: f"${n}" for n, name in enumerate(parameters, 1)}
        results = [f"column_{n}" for n in range(len(returns))]
        declared = [*parameters.values(), *map("OUT {} {}".format, results, returns)]
        definition = f"""({", ".join(declared)})
            LANGUAGE plpgsql AS $$ BEGIN {body} INTO {", ".join(results)}; END $$"""
        self.name = routines.name_of(label, definition)
        self.create_sql = f"CREATE PROCEDURE {self.name}{definition}"
        self._results = ["NULL"] * len(returns)
        # Each is by the driver's connection.
        self._times_asked: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._callers: WeakSet[object] = WeakSet()

    def call_sql(self, values: Mapping[str, str]) -> str:
        """Return the call, given SQL for the value of each placeholder."""
        arguments = [values[name] for name in self.parameters]
        return f"CALL {self.name}({', '.join(arguments + self._results)})"

    def is_worth_calling(self, db: BaseDatabaseWrapper) -> bool:
        """Return whether a connected `db` should call it in place of running the statement."""
        # Whoever counts or inspects queries must see the same ones each time.
        if db.execute_wrappers or db.queries_logged:
            return False
        if db.connection in self._callers:
            return True
        times = self._times_asked[db.connection] = self._times_asked.get(db.connection, 0) + 1
        if times == _WORTHWHILE_AFTER and self.name in routines.callable_on(db):
            self._callers.add(db.connection)
        return False
