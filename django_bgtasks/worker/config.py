"""Collects a worker's options from its flags or keywords, and from the settings."""

from dataclasses import dataclass, fields
from typing import Self

from django_bgtasks import conf, validators
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.scheduling.served_queues import ServedQueues


@dataclass(frozen=True, kw_only=True)
class Config:
    """Holds a worker's checked options. Each has a setting of the same name, in capitals."""

    # The weight of each queue, by name or pattern. None serves every queue.
    queues: dict[str, int] | None
    exclude_queues: tuple[str, ...]
    processes: int
    threads: int
    async_tasks: int
    prefetch: int | str
    burst: bool
    grace: float
    max_tasks: int | None
    max_memory: int | None
    pidfile: str | None
    logfile: str | None
    reload: bool

    @classmethod
    def of(cls, where: str, **given: object) -> Self:
        """Check the `given` options, and use the setting for each that is missing or None."""
        rules = {field.name: conf.KEYS[field.name.upper()] for field in fields(cls)}
        defaults = {name: getattr(conf.settings, name.upper()) for name in rules}
        given = {name: value for name, value in given.items() if value is not None}
        config = cls(**defaults | validators.clean(given, rules, where))
        try:
            config.served_queues()
        except ValueError as error:
            raise InvalidOption(f"{where}: {error}") from None
        return config

    @property
    def slots(self) -> int:
        """How many tasks a process may run at once."""
        return self.threads + self.async_tasks

    def served_queues(self) -> ServedQueues:
        return ServedQueues.of(self.queues, self.exclude_queues)

    def describe(self) -> str:
        return (
            f"queues {self.served_queues()}; threads {self.threads}; "
            f"async tasks {self.async_tasks}; prefetch {self.prefetch}"
        )
