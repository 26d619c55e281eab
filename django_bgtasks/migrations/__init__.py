"""Holds the queue's migrations, and the one operation of its own that they use."""

from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.operations.base import Operation
from django.db.migrations.state import ProjectState

from django_bgtasks.db import dialect_of


class TuneTables(Operation):
    """Sets the storage options that a model cannot state, for the named models or else for all."""

    def __init__(self, *models: str) -> None:
        self.models = models

    def state_forwards(self, app_label: str, state: ProjectState) -> None:
        pass

    def database_forwards(
        self,
        app_label: str,
        schema_editor: BaseDatabaseSchemaEditor,
        from_state: ProjectState,
        to_state: ProjectState,
    ) -> None:
        db, app = schema_editor.connection, to_state.apps.get_app_config(app_label)
        if self.allow_migrate_model(db.alias, app.get_model("Task")):
            models = map(app.get_model, self.models) if self.models else app.get_models()
            tables = [model._meta.db_table for model in models]
            for statement in dialect_of(db).storage_sql(db, tables):
                schema_editor.execute(statement)

    def database_backwards(self, *args: object, **kwargs: object) -> None:
        pass

    def describe(self) -> str:
        return "Set the storage options of the queue's tables"
