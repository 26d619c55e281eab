"""System checks: a wrong setting, or a database set up in a way that would hurt."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from django.conf import settings as django_settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.utils.module_loading import import_string
from django.utils.version import get_version_tuple

from django_bgtasks import conf, options, registry
from django_bgtasks.db import sqlite_modes
from django_bgtasks.db.alias import queue_alias, queue_connection
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import Schedule
from django_bgtasks.store.schedules import declarations, revising

TAG = "bgtasks"

# Django takes older ones. Before this, psycopg keeps each notification that it gets during a query.
OLDEST_PSYCOPG = (3, 2, 10)
# These brought SKIP LOCKED, and a binary collation that minds trailing spaces.
OLDEST_SERVERS = {"MariaDB": (10, 6), "MySQL": (8, 0, 17)}
# SQLite's default since 3.32. Before, it was 999, which a batch exceeds.
_SQLITE_VARIABLES = 32_766


@checks.register(TAG)
def check_settings(**kwargs: Any) -> list[checks.CheckMessage]:
    return list(_wrong_keys()) or [*_missing_modules(), *_unsuitable_database(), *_wrong_rules()]


@checks.register()
def check_schedules(**kwargs: Any) -> list[checks.CheckMessage]:
    """This imports the project's tasks, so it has no `TAG`: a supervisor must not run it."""
    if check_settings():
        return []
    try:
        registry.discover()
    except InvalidOption as error:
        return [checks.Error(str(error), id="bgtasks.E012")]
    errors: list[checks.CheckMessage] = []
    for name, fields in declarations.in_settings().items():
        try:
            revising.prepare(Schedule(**fields))
        except ValidationError as error:
            message = f"{declarations.where(name)}: {' '.join(error.messages)}"
            errors.append(checks.Error(message, id="bgtasks.E011"))
    return errors


@checks.register(checks.Tags.database)
def check_database(
    databases: Sequence[str] | None = None, **kwargs: Any
) -> list[checks.CheckMessage]:
    if not databases or any(_wrong_keys()) or queue_alias() not in databases:
        return []
    db: Any = queue_connection()
    return [*_old_database(db), *_sqlite_settings(db)]


def _old_database(db: Any) -> Iterator[checks.Error]:
    if db.vendor == "sqlite":
        db.ensure_connection()
        if db.connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) >= _SQLITE_VARIABLES:
            return
        needed = f"an SQLite that takes {_SQLITE_VARIABLES:,} parameters, as 3.32 and later do"
    elif (oldest := OLDEST_SERVERS.get(db.display_name)) and db.get_database_version() < oldest:
        needed = f"{db.display_name} {_dotted(oldest)} or later"
    else:
        return
    yield checks.Error(
        f"The queue needs {needed}. This is {_dotted(db.get_database_version())}.",
        hint="Upgrade the database, or point BGTASKS['DATABASE'] at another.",
        id="bgtasks.E005",
    )


def _dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


def _sqlite_settings(db: Any) -> Iterator[checks.Warning]:
    if db.vendor != "sqlite" or db.is_in_memory_db():
        return
    with db.cursor() as cursor:
        [journal_mode] = cursor.execute("PRAGMA journal_mode").fetchone()
    has_safe_journal = journal_mode == "wal" or sqlite_modes.is_test_database(db)
    if not has_safe_journal or db.transaction_mode not in ("IMMEDIATE", "EXCLUSIVE"):
        yield checks.Warning(
            f"With SQLite's journal mode {journal_mode.upper()} and transaction mode "
            f"{db.transaction_mode or 'DEFERRED'}, your own queries can fail with "
            "'database is locked' while a worker writes.",
            hint=f"Set no transaction_mode or journal_mode for DATABASES[{db.alias!r}], "
            "and the queue chooses IMMEDIATE and WAL.",
            id="bgtasks.W001",
        )


def _wrong_keys() -> Iterator[checks.Error]:
    given = getattr(django_settings, "BGTASKS", {})
    if not isinstance(given, Mapping):
        yield checks.Error(f"BGTASKS must be a dict, not {given!r}.", id="bgtasks.E001")
        return
    for key, value in given.items():
        try:
            options.clean({key: value}, conf.RULES, "BGTASKS")
        except InvalidOption as error:
            yield checks.Error(str(error), id="bgtasks.E001")


def _wrong_rules() -> Iterator[checks.Error]:
    try:
        declarations.in_settings()
    except InvalidOption as error:
        yield checks.Error(str(error), id="bgtasks.E010")


def _missing_modules() -> Iterator[checks.Error]:
    loaders: dict[str, Callable[[str], object]] = {
        "IMPORTS": find_spec,
        "MIDDLEWARE": import_string,
    }
    for key, load in loaders.items():
        for path in getattr(conf.settings, key):
            try:
                reason = None if load(path) else "There is no such module."
            except (ImportError, ImproperlyConfigured) as error:
                reason = str(error)
            if reason:
                message = f"BGTASKS[{key!r}] lists {path!r}, which cannot be imported."
                yield checks.Error(message, hint=reason, id="bgtasks.E002")


def _unsuitable_database() -> Iterator[checks.Error]:
    db: Any = queue_connection()
    if db.vendor not in ("postgresql", "sqlite", "mysql", "unknown"):
        yield checks.Error(
            f"The queue cannot live on {db.display_name}.",
            hint="Point BGTASKS['DATABASE'] at PostgreSQL, SQLite, MySQL or MariaDB.",
            id="bgtasks.E003",
        )
    elif db.vendor == "postgresql" and get_version_tuple(db.Database.__version__) < OLDEST_PSYCOPG:
        yield checks.Error(
            f"The queue needs psycopg {_dotted(OLDEST_PSYCOPG)} or later, "
            f"not {db.Database.__name__} {db.Database.__version__.split()[0]}.",
            hint="Install django-bgtasks[postgres]. Django then uses psycopg 3 by itself.",
            id="bgtasks.E004",
        )
