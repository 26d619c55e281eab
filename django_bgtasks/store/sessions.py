"""What a PostgreSQL session keeps from one transaction to the next.

Behind a pooler, where a client has no session of its own, it keeps nothing.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

# Server settings, by name.
Tuning = Mapping[str, str | int]

# A key in the settings of a worker's private connections: the tuning for their transactions.
OWN_TUNING = "BGTASKS_TUNING"
_FOR_A_SESSION = {"transaction_isolation": "default_transaction_isolation"}


@dataclass
class Session:
    # None until a statement has been used often enough to make it worth asking.
    keeps_state: bool | None = None
    default_isolation: str | None = None
    uses: Counter[str] = field(default_factory=Counter)
    statements: dict[str, Any] = field(default_factory=dict)
    tuning: dict[str, str | int] = field(default_factory=dict)


_sessions: WeakKeyDictionary[Any, Session] = WeakKeyDictionary()
_distrusted: set[str] = set()


def of(db: Any) -> Session:
    if (session := _sessions.get(db.connection)) is None:
        session = _sessions[db.connection] = Session()
        # psycopg must run a string once to see that it holds several statements, and spare it.
        if db.connection.prepare_threshold == 0:
            db.connection.prepare_threshold = 1
    return session


def distrust(db: Any) -> None:
    """Something clears this database's sessions, so this process leaves nothing in them again."""
    _distrusted.add(db.alias)
    _sessions[db.connection] = Session()


def keeps_state(db: Any) -> bool:
    session = of(db)
    if session.keeps_state is None:
        # psycopg clears statements when it prepares any of its own, and so may a pool's `reset`.
        pool = db.settings_dict["OPTIONS"].get("pool")
        may_clear = db.connection.prepare_threshold is not None or (
            isinstance(pool, Mapping) and "reset" in pool
        )
        session.keeps_state = not (may_clear or db.alias in _distrusted or is_pooled(db))
    return session.keeps_state


def is_pooled(db: Any) -> bool:
    """A pooler makes up the process id that it tells its clients."""
    return bool(_ask(db, "SELECT pg_backend_pid()") != db.connection.info.backend_pid)


def reads_committed(db: Any) -> bool:
    """Whether a transaction does by default. Django leaves that to the server and the role."""
    session = of(db)
    if session.default_isolation is None:
        session.default_isolation = _ask(db, "SHOW default_transaction_isolation")
    return session.default_isolation == "read committed"


def _ask(db: Any, question: str) -> Any:
    """Past Django's cursor, so that a test counts the same queries on every run."""
    with db.wrap_database_errors, db.connection.cursor() as cursor:
        return cursor.execute(question).fetchone()[0]


def set_local(tuning: Tuning) -> str:
    """Return the SQL that applies `tuning` until the transaction ends."""
    return "".join(f"SET LOCAL {name} = '{value}';" for name, value in tuning.items())


def has(db: Any, tuning: Tuning) -> bool:
    return tuning.items() <= of(db).tuning.items()


def still_needed(db: Any, tuning: Tuning) -> Tuning:
    """Apply `tuning` for good if the session can keep it. Otherwise return it.

    Only for a connection that belongs to a worker, and outside a transaction.
    """
    session = of(db)
    if not session.keeps_state:
        return tuning
    if not has(db, tuning):
        lasting = (f"SET {_FOR_A_SESSION.get(name, name)} = '{tuning[name]}';" for name in tuning)
        with db.wrap_database_errors:
            db.connection.execute("".join(lasting))
        session.tuning |= tuning
    return {}
