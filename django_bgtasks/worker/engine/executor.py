"""Holds claimed tasks, and runs them on threads and on one event loop."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from django_bgtasks import registry
from django_bgtasks.store.attempt import Attempt, Outcome, Problem, Verdict
from django_bgtasks.store.calls import StoredOptions
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.engine import verdicts
from django_bgtasks.worker.engine.coroutines import Coroutines
from django_bgtasks.worker.engine.runner import Runner
from django_bgtasks.worker.engine.slots import BegunTasks, Deadlines, Slot
from django_bgtasks.worker.engine.threads import Threads

logger = logging.getLogger(__name__)

_EXPIRED = Outcome(Verdict.EXPIRED)


class Executor:
    def __init__(
        self, config: Config, deadlines: Deadlines, on_end: Callable[[Attempt], None]
    ) -> None:
        self.config = config
        self.on_end = on_end
        self.runner = Runner()
        self.slots = [Slot(deadline) for deadline in deadlines.cells]
        # Claimed, and either waiting here or running.
        self.unfinished: set[Attempt] = set()
        self.begun = BegunTasks(deadlines)
        self.is_draining = False
        # Set by the recorder while its outcomes take so much memory that no task may add another.
        self.is_backlogged = False
        # `on_room` is called once, when fewer than `wake_below` tasks are unfinished.
        self.wake_below = 0
        self.on_room: Callable[[], None] = lambda: None
        # A rate counts on its tasks to begin this soon after their claim.
        self.start_margin = 0.025
        self._threads = Threads(self, self.slots[: config.threads])
        self._coroutines: Coroutines | None = None
        self._unknown_names: set[str] = set()

    @property
    def async_count(self) -> int:
        return 0 if self._coroutines is None else len(self._coroutines.unfinished)

    def running(self) -> list[Attempt]:
        return [attempt for slot in self.slots if (attempt := slot.attempt) is not None]

    @property
    def bytes_on_threads(self) -> int:
        slots = self.slots[: self.config.threads]
        return sum(attempt.size for slot in slots if (attempt := slot.attempt) is not None)

    def run(self) -> None:
        """Serve until `close()`. With one thread, tasks run on the caller's."""
        self._threads.run()

    def close(self) -> None:
        self._threads.close()
        if self._coroutines is not None:
            self._coroutines.close()

    def submit(self, attempts: list[Attempt]) -> None:
        self.unfinished.update(attempts)
        find, put = registry.by_name.get, self._threads.waiting.put
        coroutines = []
        for attempt in attempts:
            definition = attempt.definition = find(attempt.name)
            if definition is None:
                self._pass_on(attempt)
            elif definition.is_async:
                coroutines.append(attempt)
            else:
                put(attempt)
        if coroutines:
            self._start_coroutines().submit(coroutines)

    def hand_back(self, is_unwanted: Callable[[Attempt], bool]) -> None:
        """Give up the waiting tasks that are unwanted, keeping the order of the rest."""
        self._filter(self._threads.waiting, is_unwanted)
        if self._coroutines is not None:
            self._filter(self._coroutines.waiting, is_unwanted)
            self._coroutines.submit([])

    def begin(self, attempt: Attempt, slot: Slot) -> bool:
        """Put the attempt in its slot, unless it may no longer start."""
        if self.is_draining or self.is_backlogged or attempt.interruption is not None:
            return False
        if attempt.expires_in is not None and monotonic() - attempt.claim.at >= attempt.expires_in:
            attempt.outcome = _EXPIRED
            return False
        definition = attempt.definition
        if definition.is_rated and monotonic() > attempt.claim.start_by:
            self.start_margin = min(
                max(self.start_margin, 2 * (monotonic() - attempt.claim.at)), 60
            )
            return False
        timeout = definition.resolved.timeout
        if (
            attempt.terms is not None
            and (given := StoredOptions.decode(attempt.terms).timeout) is not None
        ):
            timeout = given
        if not self.begun.add(attempt):
            return False
        if timeout:
            slot.set_deadline(attempt, timeout)
        slot.attempt = attempt
        return True

    def finish(self, attempt: Attempt, slot: Slot | None = None) -> None:
        if slot is not None:
            slot.attempt = None
            if slot.is_timed:
                slot.is_timed, slot.deadline.at = False, 0
        # These refer back to the attempt, whose memory would then wait for the garbage collector.
        attempt.context = attempt.announcer = attempt.before_end = None
        self.unfinished.discard(attempt)
        self.on_end(attempt)
        if len(self.unfinished) < self.wake_below:
            self.wake_below = 0
            self.on_room()

    def on_own_error(self, attempt: Attempt, error: BaseException) -> None:
        """Whatever went wrong around the body, the task gets an outcome and the slot lives on."""
        logger.error("The worker could not run %s #%d.", attempt.name, attempt.id, exc_info=error)
        if attempt.outcome.verdict is Verdict.HANDED_BACK:
            attempt.outcome = Outcome(Verdict.FAILED, problem=Problem.of(error))

    def _filter(self, waiting: "SimpleQueue[Any]", is_unwanted: Callable[[Attempt], bool]) -> None:
        for attempt in list(_drain(waiting)):
            if attempt is not None and is_unwanted(attempt):
                if self._coroutines is not None:
                    self._coroutines.unfinished.discard(attempt)
                self.finish(attempt)
            else:
                waiting.put(attempt)

    def _pass_on(self, attempt: Attempt) -> None:
        if attempt.name not in self._unknown_names:
            self._unknown_names.add(attempt.name)
            logger.warning("This worker does not know %r, and leaves it for another.", attempt.name)
        attempt.outcome = verdicts.of_unknown(attempt)
        self.finish(attempt)

    def _start_coroutines(self) -> "Coroutines":
        if self._coroutines is None:
            self._coroutines = Coroutines(self, self.slots[self.config.threads :])
        return self._coroutines


def _drain(waiting: "SimpleQueue[Any]") -> Iterable[Any]:
    with suppress(Empty):
        while True:
            yield waiting.get_nowait()
