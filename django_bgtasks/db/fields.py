"""The model field and the expressions for times on the database's clock."""

from datetime import datetime
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks.db.clock import (
    as_shown,
    from_database,
    now_sql,
    to_database,
    until_sql,
    utc_sql,
)

if TYPE_CHECKING:
    _DateTimeField = models.DateTimeField[Any, Any]
else:
    _DateTimeField = models.DateTimeField


class InstantField(_DateTimeField):
    """A datetime that never repeats or skips an hour, even with `USE_TZ = False`."""

    def get_db_prep_value(
        self, value: Any, connection: BaseDatabaseWrapper, prepared: bool = False
    ) -> Any:
        value = value if prepared else self.get_prep_value(value)
        return to_database(value, connection.vendor) if isinstance(value, datetime) else value

    def select_format(self, compiler: Any, sql: str, params: Any) -> tuple[str, Any]:
        if settings.USE_TZ or compiler.query.subquery:
            return sql, params
        return utc_sql(compiler.connection.vendor, sql), params

    def from_db_value(
        self, value: datetime | None, expression: object, connection: BaseDatabaseWrapper
    ) -> datetime | None:
        if value is None or (connection.vendor == "postgresql" and settings.USE_TZ):
            return value
        return as_shown(from_database(value))


class Now(models.Func):
    """The database's time, plus seconds given as a number or an expression."""

    output_field = InstantField()
    allowed_default = False

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **kwargs: Any) -> tuple[str, Any]:
        if not self.source_expressions:
            return now_sql(connection.vendor), ()
        sql, params = compiler.compile(self.source_expressions[0])
        return now_sql(connection.vendor, sql), params


class SecondsUntil(models.Func):
    """Seconds from the database's time to an instant; negative once it has passed."""

    output_field = models.FloatField()

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **kwargs: Any) -> tuple[str, Any]:
        sql, params = compiler.compile(self.source_expressions[0])
        return until_sql(connection.vendor, sql), params
