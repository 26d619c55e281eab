"""Holds calls that are validated and encoded, so that storing them needs no task code."""

from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

import msgspec

from django_bgtasks.options import DECORATOR, STORED
from django_bgtasks.scheduling.durations import Rate

if TYPE_CHECKING:

    class _DeclaredFields(msgspec.Struct, frozen=True):
        def __getattr__(self, name: str) -> Any: ...

else:
    _DeclaredFields = msgspec.defstruct(
        "_DeclaredFields",
        [
            (name, option.format.python_type | None, None if name in DECORATOR else option.default)
            for name, option in STORED.items()
        ],
        frozen=True,
    )


class StoredOptions(_DeclaredFields, frozen=True, omit_defaults=True):
    """The options that few tasks use. They are JSON in the `terms` column, which is otherwise NULL.

    Besides the fields below, it has one for each option that is declared with `stored=True`. If
    the decorator takes that option too, None means that `using()` did not override it. Only
    `debounce` and `debounce_max` are stored wherever they were given.
    """

    fail_on_crash: bool = False
    # Set by the first `checkpoint()`, so that other tasks never query for one.
    has_checkpoint: bool = False
    on_failure: "EnqueueOptions | None" = None
    on_end: "EnqueueOptions | None" = None
    # What each middleware captured, by its dotted path, as the codec encodes it.
    captured: str | None = None
    # The dotted path of the subclass that a class method was called on.
    subclass: str | None = None
    # The alias in `TASKS` that the call was sent to, unless it is the task's own.
    backend: str | None = None
    # For a Celery task, the rest of its message: see `celery/messages.py`.
    message: str | None = None

    @staticmethod
    def from_using(using: Mapping[str, object], **fields: Any) -> "StoredOptions":
        """Add to `fields` the stored options among the validated options of `using()`."""
        for name, value in using.items():
            if name in STORED and name not in fields:
                # A timeout that is switched off is stored as 0, not left out.
                is_off = value is None and name in DECORATOR
                fields[name] = STORED[name].format.python_type() if is_off else value
        stored = StoredOptions(**fields)
        return NO_STORED_OPTIONS if stored == NO_STORED_OPTIONS else stored

    def encode(self) -> str | None:
        return None if self == NO_STORED_OPTIONS else msgspec.json.encode(self).decode()

    @staticmethod
    def decode(text: str | None) -> "StoredOptions":
        return NO_STORED_OPTIONS if text is None else msgspec.json.decode(text, type=StoredOptions)


NO_STORED_OPTIONS = StoredOptions()
# Encoded options without this text have no `on_end`, which is quicker to see than by decoding.
ON_END_KEY = '"on_end":'


class EnqueueOptions(msgspec.Struct, frozen=True, omit_defaults=True, eq=False, dict=True):
    """What a new row needs besides its arguments. Calls with the same options share one."""

    name: str
    queue_name: str
    priority: int
    keep: float
    # A schedule's row holds this struct as JSON, so the key keeps its stored name.
    stored: StoredOptions = msgspec.field(default=NO_STORED_OPTIONS, name="terms")
    concurrency: int | None = None
    # Of several rates, this has the longest period.
    rate: Rate | None = None
    more_rates: tuple[Rate, ...] = ()
    limit_name: str | None = None
    is_fair: bool = False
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

    @property
    def is_debounced(self) -> bool:
        """Whether a call puts off an equal task. A schedule's could do so for ever, so does not."""
        return self.stored.debounce is not None and self.schedule_id is None

    def with_captured(self, captured: str | None) -> "EnqueueOptions":
        return self.with_stored(captured=captured)

    def with_stored(self, **changes: object) -> "EnqueueOptions":
        stored = msgspec.structs.replace(self.stored, **changes)
        return msgspec.structs.replace(self, stored=stored)


class Call(msgspec.Struct, gc=False):
    """One call of a task, which `prepare()` returns and `enqueue_many()` takes."""

    # A schedule's row holds this struct as JSON too.
    options: EnqueueOptions = msgspec.field(name="plan")
    payload: str
    unique_key: str | None = None
    # The filled-in `limit_key` template. Without one, a limit covers all calls of the task.
    limit_key: str | None = None
    # The filled-in `fair_key` template.
    fair_key: str | None = None
