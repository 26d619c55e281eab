"""Creates what the queue keeps in PostgreSQL besides its tables. It runs after every `migrate`."""

from django.db import connections

from django_bgtasks.db import (
    citus,
    dialect_of,
    postgres_dependants,
    postgres_slots,
    routines,
)
from django_bgtasks.db.alias import queue_alias
from django_bgtasks.store import checkpoints, claim, inserts, next_due, transitions, waits


def install(using: str) -> None:
    """Create what is missing in the database `using`, if that is the queue's."""
    db = connections[using]
    if using == queue_alias() and (dialect := dialect_of(db)).has_batch_statements:
        wanted: list[routines.Installable] = [
            *claim.usual_routines(dialect),
            claim.scan_routine(dialect),
            next_due.routine(dialect),
            checkpoints.read_routine(dialect),
            checkpoints.write_routine(dialect),
            inserts.procedure(dialect),
            postgres_dependants.routine(transitions.dependants_rules()),
            postgres_slots.routine(transitions.slot_rules()),
            *transitions.bulk_success_routines(),
            transitions.success_routine(dialect),
            waits.poll_routine(dialect),
        ]
        routines.install(db, wanted)
        citus.install(db)
