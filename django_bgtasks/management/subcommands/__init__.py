"""Lists the subcommands of `manage.py bgtasks` by name."""

from django_bgtasks.management.subcommands.actions import Cancel, Prune, Retry
from django_bgtasks.management.subcommands.base import Subcommand
from django_bgtasks.management.subcommands.enqueue import Enqueue
from django_bgtasks.management.subcommands.health import Health
from django_bgtasks.management.subcommands.import_beat import ImportBeat
from django_bgtasks.management.subcommands.queues import Pause, Resume
from django_bgtasks.management.subcommands.status import Status
from django_bgtasks.management.subcommands.tasks import List, Show
from django_bgtasks.management.subcommands.waits import Send, Wake

SUBCOMMANDS: dict[str, type[Subcommand]] = {
    each.__name__.lower(): each
    for each in (
        Status,
        List,
        Show,
        Enqueue,
        Retry,
        Cancel,
        Wake,
        Send,
        Pause,
        Resume,
        Prune,
        Health,
    )
} | {"import-beat": ImportBeat}
