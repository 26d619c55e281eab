"""Decides how many tasks to claim, and which. Nothing here queries or waits."""

from collections.abc import Callable
from typing import NamedTuple

from django_bgtasks import registry
from django_bgtasks.store.attempt import ISOLATE_AFTER
from django_bgtasks.store.claim import Candidate
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.engine.prefetch import (
    HELD_BYTES,
    UNRECORDED_BYTES,
    PrefetchWindow,
    refill_threshold,
)

_LARGE_CLAIM = 32
_LARGEST_CLAIM = 2000
# Claiming stops when the completer is this many outcomes behind.
_MOST_UNRECORDED = 4000


class Load(NamedTuple):
    """What a process holds at one moment."""

    # Claimed and not yet recorded; of those, not yet ended; and of those, async.
    held: int
    unfinished: int
    coroutines: int
    # How many more bytes of arguments it may hold.
    free_bytes: int
    outcome_bytes: int
    knows_async_tasks: bool


class Take(NamedTuple):
    """Claim the first `size` tasks of a queue."""

    size: int
    # Whether to take nothing while several other large claims are under way.
    skips_if_crowded: bool = False


class Pick(NamedTuple):
    """Look at the head of a queue, and claim only the tasks that can begin at once."""

    threads: int
    coroutines: int
    most: int
    # Whether there is room for only sync or only async tasks, while the queue may have both.
    is_one_kind: bool


class Wait(NamedTuple):
    """Claim nothing until outcomes are recorded, or fewer than `below` tasks are unfinished."""

    below: int = 0


def plan_claim(
    load: Load, config: Config, window: PrefetchWindow, *, must_pick: bool
) -> Take | Pick | Wait:
    """Decide on the next claim. `must_pick` says that the queue's head may not be prefetched."""
    if load.held - load.unfinished > _MOST_UNRECORDED or load.outcome_bytes > UNRECORDED_BYTES:
        return Wait()
    # Another thread may change it.
    fixed = window.fixed
    if fixed is not None and load.held >= refill_threshold(fixed):
        return Wait()
    most = _LARGEST_CLAIM if fixed is None else fixed - load.held
    may_prefetch = not must_pick and load.free_bytes >= HELD_BYTES / 4
    prefetch = _plan_prefetch(load, config, window, most) if may_prefetch else None
    return prefetch or _plan_for_free_slots(load, config, most, must_pick)


def _plan_prefetch(
    load: Load, config: Config, window: PrefetchWindow, most: int
) -> Take | Wait | None:
    """Plan to fill the prefetch window. Return None if tasks are too slow or too large for that."""
    if window.fixed is not None:
        has_room = load.unfinished < refill_threshold(fitting := window.fitting)
        return Take(min(most, fitting - load.unfinished)) if has_room else None
    if not (prefetched := window.prefetched):
        return None
    running = config.threads + (config.async_tasks if load.coroutines else 0)
    size = running + prefetched
    threshold = min(max(refill_threshold(size), running), running + window.reserve)
    count = min(size - load.unfinished, most)
    return Take(count, count >= _LARGE_CLAIM) if load.unfinished < threshold else Wait(threshold)


def _plan_for_free_slots(
    load: Load, config: Config, most: int, must_pick: bool
) -> Take | Pick | Wait:
    threads = config.threads - (load.unfinished - load.coroutines)
    coroutines = config.async_tasks - load.coroutines if load.knows_async_tasks else 0
    if load.free_bytes <= 0:
        # Only a free thread gets a task now, and only once its last task is recorded.
        threads, coroutines = threads - (load.held - load.unfinished), 0
    if threads <= 0 and coroutines <= 0:
        return Wait(load.unfinished)
    for_any_kind = min(threads, coroutines) if load.knows_async_tasks else threads
    if for_any_kind > 0 and not must_pick:
        return Take(min(for_any_kind, most))
    return Pick(max(threads, 0), max(coroutines, 0), most, is_one_kind=for_any_kind <= 0)


class CapacityFilter:
    """Chooses the tasks for a `Pick`. `admit_suspect` is asked about each suspect, by its id."""

    def __init__(self, pick: Pick, admit_suspect: Callable[[int], bool]) -> None:
        self._pick, self._admit_suspect = pick, admit_suspect
        self.seen = self.refused_suspects = 0

    def __call__(self, head: list[Candidate]) -> list[Candidate]:
        free = {False: self._pick.threads, True: self._pick.coroutines}
        self.seen, self.refused_suspects = len(head), 0
        chosen: list[Candidate] = []
        for candidate in head:
            definition = registry.by_name.get(candidate.name)
            is_async = definition is not None and definition.is_async
            if len(chosen) == self._pick.most or free[is_async] <= 0:
                continue
            if candidate.crashes >= ISOLATE_AFTER and not self._admit_suspect(candidate.id):
                self.refused_suspects += 1
            else:
                free[is_async] -= 1
                chosen.append(candidate)
        return chosen
