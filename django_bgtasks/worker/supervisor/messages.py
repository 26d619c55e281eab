"""Lists all that a supervisor and its child tell each other. It imports no model."""

from dataclasses import dataclass

from django_bgtasks.store.attempt import Suspect
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.engine.shared_state import Deadline, SharedState


@dataclass(frozen=True)
class ChildSpec:
    """Holds what a child is started with."""

    config: Config
    verbosity: int
    worker_id: int
    shared: SharedState
    # Which of `--processes` it is, or else the suspect that it was started for.
    number: int | None
    suspect: Suspect | None
    # Given these, it only sends the signals of the attempts that were killed for missing them.
    missed: tuple[Deadline, ...] = ()
    # Whether it is the first child of its supervisor's to run tasks.
    is_first: bool = False


@dataclass(frozen=True)
class Hint:
    """Passes on a notification that the child cannot hear for itself."""

    topic: str


class Stop:
    """Tells the child to claim no more, and to end when its running tasks have."""


ToChild = Hint | Stop


@dataclass(frozen=True)
class Ready:
    """The child has loaded the project."""

    known_tasks: int


class SchedulesDeclared:
    """The child has stored the schedules of its code, so schedules may fire."""


class WakeHousekeeper:
    """The child has left work for housekeeping, and no notification will say so."""


class Replace:
    """The child claims no more, and asks for a successor."""


@dataclass(frozen=True)
class Stuck:
    """The child has a task that will not stop, and says where it is."""

    task_id: int
    traceback: str


class Kill:
    """The child has a task that will not stop, and asks to be killed."""


@dataclass(frozen=True)
class Isolate:
    """The child has found a suspect, and asks for a process to run it."""

    suspect: Suspect


class Done:
    """The child has recorded all its tasks, and is about to exit."""


ToSupervisor = Ready | SchedulesDeclared | WakeHousekeeper | Replace | Stuck | Kill | Isolate | Done
