from typing import Any

from django.db.migrations.operations.base import Operation

_POSTGRESQL = [
    # A claim adds a second entry for each row. With room for it, draining takes a sixth less work.
    "ALTER INDEX bgtasks_task_pkey SET (fillfactor = 45)",
    # By default a long history would put off the vacuum that keeps the small indexes small.
    """ALTER TABLE bgtasks_task SET (
        autovacuum_vacuum_scale_factor = 0.02,
        autovacuum_vacuum_threshold = 1000,
        vacuum_index_cleanup = on,
        vacuum_truncate = off
    )""",
]
# Store any character, and tell "a" from "A", "á" and "a ", as the other databases do.
_MYSQL = "ALTER TABLE {} CONVERT TO CHARACTER SET utf8mb4 COLLATE {}"


class TuneTables(Operation):
    """The storage options that a model cannot state."""

    def state_forwards(self, app_label: str, state: Any) -> None:
        pass

    def database_forwards(
        self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any
    ) -> None:
        db, app = schema_editor.connection, to_state.apps.get_app_config(app_label)
        if not self.allow_migrate_model(db.alias, app.get_model("Task")):
            return
        is_mariadb = db.vendor == "mysql" and db.mysql_is_mariadb
        collation = "utf8mb4_nopad_bin" if is_mariadb else "utf8mb4_0900_bin"
        statements = {
            "postgresql": _POSTGRESQL,
            "mysql": [_MYSQL.format(each._meta.db_table, collation) for each in app.get_models()],
        }
        for statement in statements.get(db.vendor, []):
            schema_editor.execute(statement)

    def database_backwards(self, *args: Any, **kwargs: Any) -> None:
        pass

    def describe(self) -> str:
        return "Set the storage options of the queue's tables"
