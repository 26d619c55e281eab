"""Makes a task commit together with a project's writes to Citus's other nodes.

Citus commits a lone write to another node just before the coordinator's own, so a crash between
the two would lose a task or repeat an atomic one. It uses two phases once a transaction writes to
a coordinator's table that it knows of. So a trigger deletes from an empty table of that kind.
"""

from django.db.backends.base.base import BaseDatabaseWrapper

_INSTALL = """DO $install$ BEGIN
    IF to_regclass('bgtasks_message') IS NULL THEN
        DROP FUNCTION IF EXISTS bgtasks_two_phase CASCADE;
        DROP TABLE IF EXISTS bgtasks_two_phase;
    ELSIF to_regclass('bgtasks_two_phase') IS NULL THEN
        CREATE TABLE bgtasks_two_phase ();
        GRANT DELETE ON bgtasks_two_phase TO PUBLIC;
        PERFORM citus_add_local_table_to_metadata('bgtasks_two_phase');
        CREATE FUNCTION bgtasks_two_phase() RETURNS trigger LANGUAGE plpgsql
            SET search_path FROM CURRENT
            AS 'BEGIN DELETE FROM bgtasks_two_phase; RETURN NULL; END';
        CREATE TRIGGER two_phase AFTER INSERT OR UPDATE ON bgtasks_task
            EXECUTE FUNCTION bgtasks_two_phase();
        CREATE TRIGGER two_phase AFTER INSERT OR UPDATE ON bgtasks_checkpoint
            EXECUTE FUNCTION bgtasks_two_phase();
        CREATE TRIGGER two_phase AFTER INSERT ON bgtasks_message
            EXECUTE FUNCTION bgtasks_two_phase();
    END IF;
END $install$"""


def install(db: BaseDatabaseWrapper) -> None:
    """Create the triggers if this PostgreSQL database has Citus."""
    with db.cursor() as cursor:
        cursor.execute("SELECT 1 FROM pg_extension WHERE extname = 'citus'")
        if cursor.fetchone():
            cursor.execute(_INSTALL)
