"""Defines the model field and the ORM expressions for times on the database's clock."""

from datetime import datetime
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.sql.compiler import SQLCompiler

from django_bgtasks.db import clock, dialect_of, queue_dialect

if TYPE_CHECKING:
    from django.db.models.sql.compiler import _AsSqlType, _ParamsT

    _DateTimeField = models.DateTimeField[Any, Any]
else:
    _DateTimeField = models.DateTimeField


class InstantField(_DateTimeField):
    """A datetime stored in UTC, so that no hour repeats or is skipped, even without `USE_TZ`."""

    def get_db_prep_value(
        self, value: object, connection: BaseDatabaseWrapper, prepared: bool = False
    ) -> object:
        value = value if prepared else self.get_prep_value(value)
        return clock.to_database(value, connection) if isinstance(value, datetime) else value

    def select_format(self, compiler: SQLCompiler, sql: str, params: "_ParamsT") -> "_AsSqlType":
        if settings.USE_TZ or compiler.query.subquery:
            return sql, params
        return dialect_of(compiler.connection).utc_sql(sql), params

    def from_db_value(
        self, value: datetime | None, expression: object, connection: BaseDatabaseWrapper
    ) -> datetime | None:
        if value is None or (connection.features.supports_timezones and settings.USE_TZ):
            return value
        return clock.as_shown(clock.from_database(value))


class Now(models.Func):
    """The database's time, plus seconds given as a number or an expression."""

    output_field = InstantField()
    allowed_default = False

    def as_sql(
        self, compiler: SQLCompiler, connection: BaseDatabaseWrapper, *args: object, **extra: object
    ) -> "_AsSqlType":
        if not self.source_expressions:
            return queue_dialect().now_sql(), ()
        sql, params = compiler.compile(self.source_expressions[0])
        return queue_dialect().now_sql(sql), params


class SecondsUntil(models.Func):
    """The seconds from the database's time to an instant, negative once it has passed."""

    output_field = models.FloatField()

    def as_sql(
        self, compiler: SQLCompiler, connection: BaseDatabaseWrapper, *args: object, **extra: object
    ) -> "_AsSqlType":
        sql, params = compiler.compile(self.source_expressions[0])
        return queue_dialect().until_sql(sql), params
