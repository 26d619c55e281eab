"""Keeps the queue's rows out of the libraries that cache the ORM's queries.

Workers change rows with SQL that those libraries do not see, so a cached row would stay stale.
"""

import re
from importlib import import_module

from django.apps import apps
from django.conf import settings
from django.db.backends.base.base import BaseDatabaseWrapper


def exclude(app_label: str) -> None:
    """Add the app to each library's own list of exceptions, which it reads in its `ready()`."""
    if apps.is_installed("cachalot"):
        listed = getattr(settings, "CACHALOT_UNCACHABLE_APPS", ())
        settings.CACHALOT_UNCACHABLE_APPS = (*listed, app_label)
        _match_whole_table_names()
    if apps.is_installed("cacheops"):
        settings.CACHEOPS = {**getattr(settings, "CACHEOPS", {}), f"{app_label}.*": None}


def _match_whole_table_names() -> None:
    """Stop cachalot from taking a write to `bgtasks_task` for one to a project's `tasks_task`."""
    # It looks for each table's name anywhere in raw SQL, and has no setting or hook for that.
    # tests/hosts/test_caching.py fails if this private function changes.
    patches = vars(import_module("cachalot.monkey_patch"))
    if (by_substring := patches.get("_get_tables_from_sql")) is None:
        return

    def tables_in(db: BaseDatabaseWrapper, sql: str, **options: object) -> set[str]:
        tables: set[str] = by_substring(db, sql, **options)
        if "bgtasks_" not in sql:
            return tables
        return {table for table in tables if re.search(rf"(?<!\w){re.escape(table)}(?!\w)", sql)}

    patches["_get_tables_from_sql"] = tables_in
