"""Defines `Worker`. Users may import it before `django.setup()`, so it imports no model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta

from django_bgtasks import registry
from django_bgtasks.worker.config import Config
from django_bgtasks.worker.hosting import Hosted

_SAFE_POINT_TIMEOUT = 1.0


class Worker(Hosted):
    """Runs tasks inside any process, as `run_bgtasks` does in its own.

    Having no supervisor, it cannot force a timeout or outlast a task that holds the GIL.
    """

    def __init__(
        self,
        *,
        queues: str | Sequence[str] | Mapping[str, int] | None = None,
        exclude_queues: str | Sequence[str] | None = None,
        threads: int | None = None,
        async_tasks: int | None = None,
        prefetch: int | str | None = None,
        burst: bool | None = None,
        grace: float | timedelta | None = None,
    ) -> None:
        super().__init__()
        config = Config.of(
            "Worker()",
            queues=queues,
            exclude_queues=exclude_queues,
            threads=threads,
            async_tasks=async_tasks,
            prefetch=prefetch,
            burst=burst,
            grace=grace,
        )
        # Nothing would replace this process.
        self.config = replace(config, max_tasks=None, max_memory=None)

    def stop(self) -> bool:
        """Claim no more and wait up to `grace`. Return whether every task has ended.

        Those that have not are interrupted at their next safe point, and recorded when they end.
        """
        if not self.is_running:
            return True
        self.drain()
        if self._engine.is_called_by_own_task():
            # The task would be waiting for itself.
            return False
        if not self.wait(self.config.grace):
            self._engine.interrupt_running()
        return self.wait(_SAFE_POINT_TIMEOUT)

    def drain(self) -> None:
        if self.is_running:
            self._engine.drain()

    def _prepare(self) -> None:
        # This imports the models, so not before the worker starts.
        from django_bgtasks.worker.embedded_engine import EmbeddedEngine

        registry.discover()
        self._engine = EmbeddedEngine(self.config)

    def _serve(self) -> None:
        self._engine.run()
