"""A task that is about to be stored: checked, encoded and in need of no task code."""

from datetime import datetime

import msgspec

from django_bgtasks.scheduling.durations import Rate


class StoredOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    """The options that few tasks use, kept in one column that is otherwise NULL."""

    retries: int | None = None
    # 0 lifts the timeout of the decorator or the settings.
    timeout: float | None = None
    fail_on_crash: bool = False
    even_if_failed: bool = False
    # The template given to `using()`, for when the arguments are corrected. "" lifts the task's.
    limit_key: str | None = None
    # Set by the first `checkpoint()`, so that other tasks never query for one.
    has_checkpoint: bool = False
    on_failure: "EnqueueOptions | None" = None
    # What each middleware captured, by its dotted path, as the codec encodes it.
    captured: str | None = None
    # The dotted path of the subclass that a class method was called on.
    subclass: str | None = None
    # The alias in `TASKS` that the call was sent to, unless it is the task's own.
    backend: str | None = None

    def encode(self) -> str | None:
        return None if self == NO_STORED_OPTIONS else msgspec.json.encode(self).decode()

    @staticmethod
    def decode(text: str | None) -> "StoredOptions":
        return NO_STORED_OPTIONS if text is None else msgspec.json.decode(text, type=StoredOptions)


NO_STORED_OPTIONS = StoredOptions()


class EnqueueOptions(msgspec.Struct, frozen=True, omit_defaults=True, eq=False, dict=True):
    """All that is the same for each call made with one set of options. It encodes as JSON."""

    name: str
    queue_name: str
    priority: int
    keep: float
    # A schedule's row holds this struct as JSON, so the key keeps its stored name.
    stored: StoredOptions = msgspec.field(default=NO_STORED_OPTIONS, name="terms")
    concurrency: int | None = None
    rate: Rate | None = None
    # An aware datetime, or seconds from now.
    run_after: datetime | float | None = None
    expires: datetime | float | None = None
    depends_on: tuple[int, ...] = ()
    title: str | None = None
    description: str | None = None
    ref: str | None = None
    schedule_id: int | None = None

    @property
    def is_limited(self) -> bool:
        return self.concurrency is not None or self.rate is not None

    def with_captured(self, captured: str | None) -> "EnqueueOptions":
        stored = msgspec.structs.replace(self.stored, captured=captured)
        return msgspec.structs.replace(self, stored=stored)


class Call(msgspec.Struct, gc=False):
    """What `prepare()` returns and `enqueue_many()` takes."""

    options: EnqueueOptions = msgspec.field(name="plan")
    payload: str
    unique_key: str | None = None
    # The filled-in `limit_key` template. Without one, a limit covers all calls of the task.
    limit_key: str | None = None
