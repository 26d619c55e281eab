"""Defines a partial index that also works on databases that have none."""

from collections.abc import Sequence
from typing import Any

from django.db import models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.backends.ddl_references import Statement


class PartialIndex(models.Index):
    """Covers only the rows that match `where`, so that the rest cost it nothing.

    MySQL has no such index. There it covers all rows, led by the `prefix` fields. Django's own
    `condition` would drop the condition instead, and warn in every project.
    """

    def __init__(
        self,
        *,
        name: str,
        fields: list[str],
        where: models.Q,
        prefix: tuple[str, ...] = (),
        unique: bool = False,
    ) -> None:
        super().__init__(name=name, fields=fields)
        self.where, self.prefix, self.unique = where, prefix, unique

    def deconstruct(self) -> tuple[str, Sequence[object], dict[str, object]]:
        path, args, kwargs = super().deconstruct()
        extra = {"where": self.where, "prefix": self.prefix, "unique": self.unique}
        return path, args, kwargs | {name: value for name, value in extra.items() if value}

    def create_sql(
        self,
        model: type[models.Model],
        schema_editor: BaseDatabaseSchemaEditor,
        using: str = "",
        **kwargs: Any,
    ) -> Statement:
        if schema_editor.connection.features.supports_partial_indexes:
            index = models.Index(name=self.name, fields=self.fields, condition=self.where)
        else:
            index = models.Index(name=self.name, fields=[*self.prefix, *self.fields])
        statement = index.create_sql(model, schema_editor, using, **kwargs)
        if self.unique:
            statement.template = statement.template.replace("CREATE INDEX", "CREATE UNIQUE INDEX")
        return statement
