"""Detects what a task leaves on a database connection, which the next task must not see.

There are two kinds: state in the server's session, and attributes of Django's wrapper object.
"""

import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.dummy.base import DatabaseWrapper as BareWrapper
from django.utils.functional import cached_property

Attributes = dict[str, object]

# A statement that begins any other way may change the session: SET, CREATE, LISTEN, PRAGMA, CALL.
# So may a plain BEGIN, as MySQL's drivers do not tell whether it was left open.
_ORDINARY = re.compile(
    r"""[\s(]*(?:$|select|insert|update|delete|with|merge|replace|values|show|explain|execute
    |savepoint|release|rollback|commit|notify|begin\s+(?:deferred|immediate|exclusive)
    |set\s+(?:local|transaction|constraints)\s)""",
    re.VERBOSE,
)
_LITERALS_AND_COMMENTS = re.compile(r"'[^']*'|\"[^\"]*\"|--[^\n]*|/\*.*?\*/", re.DOTALL)
# What an ordinary statement can leave: a lock, a setting, a temporary table or a MySQL variable.
_LASTING = re.compile(
    r"""advisory_lock|get_lock\s*\(|into\s+(?:(?:local\s+)?temp(?:orary)?\s|@)|@\w+\s*:=
    |set_config\s*\((?!(?:(?!set_config).)*,\s*true\s*\))""",
    re.VERBOSE | re.DOTALL,
)
_LONGEST_REMEMBERED = 2000


def may_change_session(sql: str) -> bool:
    """Return whether a statement may change its session for longer than a transaction."""
    # The ORM sends the same few statements over and over.
    return _remembered(sql) if len(sql) <= _LONGEST_REMEMBERED else _may_change_session(sql)


def _may_change_session(sql: str) -> bool:
    sql = sql.lower()
    # Substring tests are far quicker than a pattern, and clear nearly all of the ORM's statements.
    is_suspect = ";" in sql or "@" in sql or "_lock" in sql or "set_config" in sql
    selects_into = "into" in sql and not sql.startswith("insert")
    if not (is_suspect or selects_into) and _ORDINARY.match(sql):
        return False
    sql = _LITERALS_AND_COMMENTS.sub(" ", sql)
    return bool(_LASTING.search(sql)) or not all(map(_ORDINARY.match, sql.split(";")))


_remembered = lru_cache(maxsize=128)(_may_change_session)


class AttributeSnapshot:
    """A copy of a wrapper's attributes, from which it can undo a task's changes to them.

    Libraries keep state such as the current tenant there. Django has no hook for that, so this
    reads the wrapper's `__dict__`. It leaves alone the attributes that Django itself manages.
    """

    def __init__(self, db: BaseDatabaseWrapper) -> None:
        self._live = vars(db)
        wrapper_class: type = type(db)
        self._managed = _managed_by_django(wrapper_class)
        # Only django-tenants has this method.
        self._leave_tenant = getattr(db, "set_schema_to_public", None)
        self._saved: dict[str, Any] = {}
        self._save(self._live.keys() - self._managed)
        # How many attributes the wrapper had when it was last known to be unchanged.
        self._count = len(self._live)

    def has_other_settings(self) -> bool:
        """Return whether `settings_dict` has been changed, so that it may name another database."""
        live, saved = self._live["settings_dict"], self._saved["settings_dict"]
        if self._leave_tenant is not None:
            return bool(live | {"SCHEMA": None} != saved | {"SCHEMA": None})
        return bool(live != saved)

    def sets_tenant(self, sql: str) -> bool:
        """Return whether `sql` is what django-tenants sends before each task's first query."""
        return self._leave_tenant is not None and sql.startswith("SET search_path")

    def take(self) -> Attributes:
        """Restore the saved attributes, and return the changes, which `put()` applies again."""
        if self._is_unchanged():
            return {}
        live, saved = self._live, self._saved
        changes = {
            name: live.pop(name)
            for name in live.keys() - self._managed
            if name not in saved or live[name] != saved[name]
        }
        live |= {name: _copy(saved[name]) for name in saved.keys() - live.keys()}
        self._count = len(live)
        if self._leave_tenant is not None:
            # Another task may change the search path in between, so it must be sent again.
            changes.pop("search_path_set_schemas", None)
            if "tenant" in changes:
                # This also clears the cache of the tenant's content types.
                self._leave_tenant()
                self._save(live.keys() - self._managed)
        return changes

    def put(self, changes: Attributes) -> None:
        self._live |= changes

    @contextmanager
    def keeping_additions(self) -> Iterator[None]:
        """Add to the snapshot the attributes and execute wrappers that are added in this block."""
        live, saved = self._live, self._saved
        names, wrappers = {*live, *self._managed}, list(live["execute_wrappers"])
        try:
            yield
        finally:
            saved["execute_wrappers"] += [w for w in live["execute_wrappers"] if w not in wrappers]
            self._save(live.keys() - names)

    def _is_unchanged(self) -> bool:
        """Return whether there is nothing to undo. It is quick, as most tasks change nothing."""
        live = self._live
        try:
            return len(live) == self._count and self._read(live) == self._saved_values
        except KeyError:
            return False

    def _save(self, names: Iterable[str]) -> None:
        self._saved |= {name: _copy(self._live[name]) for name in names}
        self._read = itemgetter(*self._saved)
        self._saved_values = self._read(self._saved)


@cache
def _managed_by_django(wrapper_class: type) -> set[str]:
    """Return the attributes in which Django tracks a connection's state or caches a property."""
    cached = inspect.getmembers(wrapper_class, lambda member: isinstance(member, cached_property))
    names = {*vars(BareWrapper({})), *dict(cached)}
    names |= {"_named_cursor_idx", "isolation_level", "transaction_mode"}
    return names - {"settings_dict", "execute_wrappers", "force_debug_cursor"}


def _copy(value: object) -> object:
    """Copy plain containers, so that a change inside one shows. Share everything else."""
    if type(value) is dict:
        return {key: _copy(each) for key, each in value.items()}
    if type(value) is list or type(value) is set:
        return value.copy()
    return value
