"""Holds the queue's migrations, and the operations of its own that they use."""

from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.operations.base import Operation
from django.db.migrations.state import ProjectState

from django_bgtasks.db import dialect_of


class TableOperation(Operation):
    """Acts on the tables of the named models, or else of all. There is nothing to undo."""

    def __init__(self, *models: str) -> None:
        self.models = models

    def apply(self, schema_editor: BaseDatabaseSchemaEditor, tables: list[str]) -> None:
        raise NotImplementedError

    def state_forwards(self, app_label: str, state: ProjectState) -> None:
        pass

    def database_forwards(
        self,
        app_label: str,
        schema_editor: BaseDatabaseSchemaEditor,
        from_state: ProjectState,
        to_state: ProjectState,
    ) -> None:
        app = to_state.apps.get_app_config(app_label)
        if self.allow_migrate_model(schema_editor.connection.alias, app.get_model("Task")):
            models = map(app.get_model, self.models) if self.models else app.get_models()
            self.apply(schema_editor, [model._meta.db_table for model in models])

    def database_backwards(self, *args: object, **kwargs: object) -> None:
        pass


class TuneTables(TableOperation):
    """Sets the storage options that a model cannot state."""

    def apply(self, schema_editor: BaseDatabaseSchemaEditor, tables: list[str]) -> None:
        db = schema_editor.connection
        for statement in dialect_of(db).storage_sql(db, tables):
            schema_editor.execute(statement)

    def describe(self) -> str:
        return "Set the storage options of the queue's tables"


class LockTables(TableOperation):
    """Waits for a moment at which the tables can be altered without holding up the site."""

    reduces_to_sql = False

    def apply(self, schema_editor: BaseDatabaseSchemaEditor, tables: list[str]) -> None:
        db = schema_editor.connection
        dialect_of(db).lock_tables(db, tables)

    def describe(self) -> str:
        return "Lock the queue's tables"
