"""Locks busy PostgreSQL tables for a migration, without holding up their users for long."""

import time
from collections.abc import Iterable

from django.db import OperationalError, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks.db import errors

_WAIT_FOR_EACH = "100ms"
_PAUSE = 0.5


def acquire(db: BaseDatabaseWrapper, tables: Iterable[str]) -> None:
    """Lock the tables until the transaction ends. While others hold them, let go and try again.

    Every query queues behind a waiting lock, so one long transaction would stop the whole site.
    """
    names = ", ".join(map(db.ops.quote_name, tables))
    with db.cursor() as cursor:
        # This one holds up no query, and waits for long enough that autovacuum gives way.
        cursor.execute(f"LOCK TABLE {names} IN SHARE UPDATE EXCLUSIVE MODE")
        while True:
            try:
                with transaction.atomic(db.alias):
                    cursor.execute(f"SET LOCAL lock_timeout = '{_WAIT_FOR_EACH}'")
                    cursor.execute(f"LOCK TABLE {names} IN ACCESS EXCLUSIVE MODE")
                    cursor.execute("SET LOCAL lock_timeout TO DEFAULT")
                    return
            except OperationalError as error:
                if not errors.is_lock_timeout(error):
                    raise
            time.sleep(_PAUSE)
