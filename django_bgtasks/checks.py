"""Defines the system checks for wrong settings and for an unsuitable database."""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec

from django.apps import apps
from django.conf import settings as django_settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.utils.module_loading import import_string

from django_bgtasks import conf, registry, validators
from django_bgtasks.db import dialect_of, sqlite_modes
from django_bgtasks.db.alias import queue_alias, queue_connection
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import Schedule
from django_bgtasks.registry import shared_limits
from django_bgtasks.store.schedules import declarations, validation
from django_bgtasks.worker import celery_hooks

TAG = "bgtasks"


@checks.register(TAG)
def check_settings(**kwargs: object) -> list[checks.CheckMessage]:
    """Check `BGTASKS`, without a query and without importing any task."""
    return list(_wrong_keys()) or [*_missing_modules(), *_unsuitable_database(), *_wrong_rules()]


@checks.register()
def check_schedules(**kwargs: object) -> list[checks.CheckMessage]:
    """Check the declared schedules. It imports tasks, so it lacks the `TAG` a supervisor runs."""
    if check_settings():
        return []
    try:
        registry.discover()
    except InvalidOption as error:
        return [checks.Error(str(error), id="bgtasks.E012")]
    except Exception as error:
        # An error would block `migrate`, which needs no task and may be the very cure.
        message = f"No worker can start, as importing the tasks raised {error!r}."
        hint = "".join(traceback.format_exception(error))
        return [checks.Warning(message, hint=hint, id="bgtasks.W003")]
    errors: list[checks.CheckMessage] = []
    for name, fields in declarations.in_settings().items():
        try:
            validation.prepare_call(Schedule(**fields))
        except ValidationError as error:
            message = f"{declarations.where(name)}: {' '.join(error.messages)}"
            errors.append(checks.Error(message, id="bgtasks.E011"))
    for message in shared_limits.disagreements(registry.by_name.values()):
        hint = "Give them all the same concurrency and rate, as in @background_task(**STRIPE)."
        errors.append(checks.Error(message, hint=hint, id="bgtasks.E013"))
    if "django_bgtasks.celery.beat.declarations" in sys.modules:
        errors += import_module("django_bgtasks.celery.beat.checks").unsent_entries()
    return errors


@checks.register(checks.Tags.database)
def check_database(
    databases: Sequence[str] | None = None, **kwargs: object
) -> list[checks.CheckMessage]:
    """Check the version and the modes of the queue's database."""
    if not databases or any(_wrong_keys()) or queue_alias() not in databases:
        return []
    db = queue_connection()
    messages: list[checks.CheckMessage] = []
    if needed := dialect_of(db).needed_server(db):
        version = ".".join(map(str, db.get_database_version()))
        message = f"The queue needs {needed}. This is {version}."
        hint = "Upgrade the database, or point BGTASKS['DATABASE'] at another."
        messages.append(checks.Error(message, hint=hint, id="bgtasks.E005"))
    if modes := sqlite_modes.unsafe_modes(db):
        message = (
            f"With SQLite's {modes}, your own queries can fail with "
            "'database is locked' while a worker writes."
        )
        hint = (
            f"Set no transaction_mode or journal_mode for DATABASES[{db.alias!r}], "
            "and the queue chooses IMMEDIATE and WAL."
        )
        messages.append(checks.Warning(message, hint=hint, id="bgtasks.W001"))
    if apps.is_installed("django_celery_beat") and celery_hooks.is_in_settings():
        messages += import_module("django_bgtasks.celery.beat.checks").unimported_rows()
    return messages


def _wrong_keys() -> Iterator[checks.Error]:
    given = getattr(django_settings, "BGTASKS", {})
    if not isinstance(given, Mapping):
        yield checks.Error(f"BGTASKS must be a dict, not {given!r}.", id="bgtasks.E001")
        return
    for key, value in given.items():
        try:
            validators.clean({key: value}, conf.KEYS, "BGTASKS")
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
    db = queue_connection()
    # Django's dummy back end stands in where a project has set no database yet.
    if not dialect_of(db).is_supported and db.settings_dict["ENGINE"] != "django.db.backends.dummy":
        yield checks.Error(
            f"The queue cannot live on {db.display_name}.",
            hint="Point BGTASKS['DATABASE'] at PostgreSQL, SQLite, MySQL or MariaDB.",
            id="bgtasks.E003",
        )
    elif needed := dialect_of(db).needed_driver(db):
        yield checks.Error(
            f"The queue needs {needed}.",
            hint="Install django-bgtasks[postgres]. Django then uses psycopg 3 by itself.",
            id="bgtasks.E004",
        )
