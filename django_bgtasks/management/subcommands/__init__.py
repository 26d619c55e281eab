"""Lists the subcommands of `manage.py bgtasks`, each named after its class."""

from django_bgtasks.management.subcommands.actions import Cancel, Prune, Retry
from django_bgtasks.management.subcommands.base import Subcommand
from django_bgtasks.management.subcommands.enqueue import Enqueue
from django_bgtasks.management.subcommands.health import Health
from django_bgtasks.management.subcommands.queues import Pause, Resume
from django_bgtasks.management.subcommands.status import Status
from django_bgtasks.management.subcommands.tasks import List, Show

SUBCOMMANDS: dict[str, type[Subcommand]] = {
    each.__name__.lower(): each
    for each in (Status, List, Show, Enqueue, Retry, Cancel, Pause, Resume, Prune, Health)
}
