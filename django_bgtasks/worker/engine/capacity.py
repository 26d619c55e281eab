"""Choosing, from the head of a queue, only tasks that can begin at once."""

from collections.abc import Callable

from django_bgtasks import registry
from django_bgtasks.store.attempt import ISOLATE_AFTER
from django_bgtasks.store.claim import Candidate


class CapacityFilter:
    """`may_run_suspect` is asked about each task that has been in too many crashes."""

    def __init__(
        self, threads: int, coroutines: int, most: int, may_run_suspect: Callable[[Candidate], bool]
    ) -> None:
        self.threads, self.coroutines, self.most = threads, coroutines, most
        self.may_run_suspect = may_run_suspect
        self.seen = self.suspects = 0

    def __call__(self, head: list[Candidate]) -> list[Candidate]:
        free = {False: self.threads, True: self.coroutines}
        self.seen, self.suspects = len(head), 0
        chosen: list[Candidate] = []
        for candidate in head:
            definition = registry.by_name.get(candidate.name)
            is_async = definition is not None and definition.is_async
            if len(chosen) == self.most or free[is_async] <= 0:
                continue
            if candidate.crashes >= ISOLATE_AFTER and not self.may_run_suspect(candidate):
                self.suspects += 1
            else:
                free[is_async] -= 1
                chosen.append(candidate)
        return chosen
