"""Running the statements that PostgreSQL gets again and again.

Planning such a statement costs more than running it, so a session keeps the plan if it can.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from django.db import Error

from django_bgtasks.store import libpq, sessions
from django_bgtasks.store.sessions import Tuning

Parameters = Sequence[Any] | Mapping[str, Any]

# A connection that serves a single request gains nothing.
_PREPARE_AFTER = 5
_MOST_STATEMENTS = 100
_NO_SUCH_STATEMENT = "26000"
_PARAMETER = re.compile(r"%\((\w+)\)s")


class Statement:
    """`sql`, which names its parameters, as the session has prepared it."""

    def __init__(self, db: Any, name: str, sql: str) -> None:
        self.name = name.encode()
        self.parameters = list(dict.fromkeys(_PARAMETER.findall(sql)))
        arguments = ", ".join(f"%({each})s" for each in self.parameters)
        self.as_sql = f"EXECUTE {name}({arguments})" if arguments else f"EXECUTE {name}"
        numbered = _PARAMETER.sub(lambda match: f"${self.parameters.index(match[1]) + 1}", sql)
        # Past Django's cursor, so that a test counts the same queries on every run.
        with db.wrap_database_errors:
            db.connection.execute(f"PREPARE {name} AS {numbered}")

    def fetch(self, db: Any, params: Any) -> list[Any]:
        values = [params[name] for name in self.parameters]
        return libpq.fetch(db, db.connection.pgconn.send_query_prepared, self.name, values)


def fetch(db: Any, sql: str, params: Parameters, tuning: Tuning) -> list[Any]:
    """Return the rows of `sql`. `tuning` holds until its transaction ends."""
    _connect(db)
    # The ORM's SQL passes statuses by position, and a plan blind to them has no partial index.
    if isinstance(params, tuple | list) or (statement := _prepared(db, sql)) is None:
        return _fetch_with_cursor(db, sql, params, tuning)
    try:
        if not tuning and libpq.may_skip_cursor(db):
            return statement.fetch(db, params)
        return _fetch_with_cursor(db, statement.as_sql, params, tuning)
    except Error as error:
        if getattr(error.__cause__, "sqlstate", None) != _NO_SUCH_STATEMENT:
            raise
        sessions.distrust(db)
        if not db.autocommit:
            raise
    return _fetch_with_cursor(db, sql, params, tuning)


def _connect(db: Any) -> None:
    if type(db).__module__.startswith("django."):
        db.close_if_health_check_failed()
        db.ensure_connection()
    else:
        # Another backend may do more as it opens a cursor, such as choose a tenant's schema.
        db.cursor().close()


def _fetch_with_cursor(db: Any, sql: str, params: Parameters, tuning: Tuning) -> list[Any]:
    with db.cursor() as cursor:
        if tuning or db.features.uses_server_side_binding:
            # Statements sent as one string are one transaction and one round trip.
            cursor.execute(db.ops.compose_sql(sessions.set_local(tuning) + sql, params))
            while cursor.nextset():
                pass
        else:
            cursor.execute(sql, params)
        return cursor.fetchall()  # type: ignore[no-any-return]


def _prepared(db: Any, sql: str) -> Statement | None:
    session = sessions.of(db)
    if (statement := session.statements.get(sql)) is not None:
        return statement  # type: ignore[no-any-return]
    if session.keeps_state is False or len(session.statements) >= _MOST_STATEMENTS:
        return None
    if len(session.uses) > 10 * _MOST_STATEMENTS:
        session.uses.clear()
    session.uses[sql] += 1
    if session.uses[sql] < _PREPARE_AFTER or not sessions.keeps_state(db):
        return None
    statement = session.statements[sql] = Statement(db, f"bgtasks_{len(session.statements)}", sql)
    return statement
