"""Sends each claimed attempt to a thread or to the event loop."""

import logging
from collections.abc import Callable

from django_bgtasks import registry
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.worker.engine import outcomes
from django_bgtasks.worker.engine.coroutines import Coroutines
from django_bgtasks.worker.engine.held import HeldTasks
from django_bgtasks.worker.engine.lifecycle import Lifecycle
from django_bgtasks.worker.engine.runner import Runner
from django_bgtasks.worker.engine.running import RunningTasks
from django_bgtasks.worker.engine.shared_state import SharedState
from django_bgtasks.worker.engine.threads import Threads

logger = logging.getLogger(__name__)


class Executor:
    """Runs sync tasks on threads, and async tasks on an event loop that starts with the first."""

    def __init__(
        self, threads: int, shared: SharedState, lifecycle: Lifecycle, held: HeldTasks
    ) -> None:
        self.running = RunningTasks(threads, shared, lifecycle, held)
        self._shared, self._lifecycle, self._held = shared, lifecycle, held
        self._runner = Runner()
        self._threads = Threads(self.running, self._runner, lifecycle)
        self._coroutines: Coroutines | None = None
        self._unknown_names: set[str] = set()

    @property
    def async_count(self) -> int:
        """The number of async tasks that are waiting or running."""
        return 0 if self._coroutines is None else self._coroutines.count

    def run(self) -> None:
        """Run tasks until `close()`. With one thread, they run on the caller's."""
        self._threads.run()

    def close(self) -> None:
        self._threads.close()
        if self._coroutines is not None:
            self._coroutines.close()

    def submit(self, attempts: list[Attempt]) -> None:
        """Take over the attempts of one claim."""
        self._shared.note_received(attempts[0].claim.token)
        self._held.add(attempts)
        find, put = registry.by_name.get, self._threads.put
        coroutines = []
        for attempt in attempts:
            if (definition := find(attempt.name)) is None:
                self._leave_unknown(attempt)
                continue
            attempt.definition = definition
            if definition.is_async:
                coroutines.append(attempt)
            else:
                put(attempt)
        if coroutines:
            if self._coroutines is None:
                self._coroutines = Coroutines(self.running, self._runner, self._lifecycle)
            self._coroutines.submit(coroutines)

    def hand_back(self, is_unwanted: Callable[[Attempt], bool]) -> None:
        """Give up the unwanted attempts that have not begun, keeping the order of the rest."""
        unwanted = self._threads.withdraw(is_unwanted)
        if self._coroutines is not None:
            unwanted += self._coroutines.withdraw(is_unwanted)
        for attempt in unwanted:
            self._held.end(attempt)

    def _leave_unknown(self, attempt: Attempt) -> None:
        if attempt.name not in self._unknown_names:
            self._unknown_names.add(attempt.name)
            logger.warning("This worker does not know %r, and leaves it for another.", attempt.name)
        attempt.outcome = outcomes.of_unknown(attempt)
        self._held.end(attempt)
