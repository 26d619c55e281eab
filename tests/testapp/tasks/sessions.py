"""Tasks that show what becomes of the connection which they run on."""

from django.db import connection

from django_bgtasks import background_task
from tests.testapp.models import Note

# Django or a pooler sets the first three left out. The last starts afresh with each transaction.
SESSION_STATE = """
    SELECT name, setting FROM pg_settings WHERE source = 'session'
    AND name NOT IN ('TimeZone', 'client_encoding', 'application_name', 'transaction_isolation')
    UNION ALL SELECT name, setting FROM pg_settings WHERE setting LIKE 'bgtasks%'
    UNION ALL SELECT 'listens', pg_listening_channels()
    UNION ALL SELECT 'locks', objid::text FROM pg_locks
    WHERE locktype = 'advisory' AND pid = pg_backend_pid()
    UNION ALL SELECT 'prepared', name FROM pg_prepared_statements WHERE from_sql"""


@background_task(retries=0)
def session_state():
    with connection.cursor() as cursor:
        return cursor.execute(SESSION_STATE).fetchall()


@background_task(atomic=True, retries=0)
def atomic_note(text):
    return Note.objects.create(text=text).text


@background_task(unique=True, concurrency=2)
def unique_and_limited(value):
    return value
