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
    "status": Status,
    "list": List,
    "show": Show,
    "enqueue": Enqueue,
    "retry": Retry,
    "cancel": Cancel,
    "wake": Wake,
    "send": Send,
    "pause": Pause,
    "resume": Resume,
    "prune": Prune,
    "health": Health,
    "import-beat": ImportBeat,
}
