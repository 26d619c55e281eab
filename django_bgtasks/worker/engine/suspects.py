"""Keeps suspects apart. A suspect is a task that has been in two crashes."""

from time import monotonic

from django_bgtasks.store.attempt import Suspect
from django_bgtasks.worker.engine.held import HeldTasks
from django_bgtasks.worker.engine.lifecycle import Supervision

# How often to ask the supervisor to isolate the suspects that are still waiting.
_ISOLATE_EVERY = 0.25


class Suspects:
    """Sends suspects to processes of their own, so that a third crash takes no other task.

    An embedded worker has no process to spare. It runs one suspect at a time instead.
    """

    def __init__(self, held: HeldTasks, supervisor: Supervision | None) -> None:
        self._held, self._supervisor = held, supervisor
        # The suspect that runs in this process.
        self.running_id: int | None = None
        self._ask_again_at = 0.0

    @property
    def are_skipped(self) -> bool:
        """Whether a suspect is being dealt with, so that claims should pass over the others."""
        return self.running_id is not None or monotonic() < self._ask_again_at

    def admit(self, queue_name: str, task_id: int) -> bool:
        """Return whether this process may claim the suspect now."""
        if self._supervisor is not None:
            self._supervisor.isolate(Suspect(queue_name, task_id))
            self._ask_again_at = monotonic() + _ISOLATE_EVERY
            return False
        if self.running_id is not None:
            return False
        self.running_id = task_id
        return True

    def forget_recorded(self) -> bool:
        """Make way for the next suspect if the last is recorded. Return whether that happened."""
        if self.running_id is None:
            return False
        if any(attempt.id == self.running_id for attempt in self._held.attempts.copy()):
            return False
        self.running_id = None
        return True
