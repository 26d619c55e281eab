"""Declares every option of `@background_task` and `using()`, each in one entry.

Type checkers read the three TypedDicts here. The decorator, `using()`, the settings, the system
checks, schedules, the REST API and the command line read the `Option` in each entry.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum
from typing import Annotated, Literal, Protocol, TypedDict, TypeVar, get_type_hints

from django.db.models import Model

from django_bgtasks import validators
from django_bgtasks.scheduling import cron
from django_bgtasks.scheduling.durations import to_seconds

Duration = float | timedelta


class Format(Enum):
    """How a value is written in a request or on the command line, and its type once validated."""

    STRING = "string", str
    BOOLEAN = "boolean", bool
    BOOLEAN_OR_STRING = "boolean string", bool | str
    INTEGER = "integer", int
    INTEGER_OR_NAME = "integer string", int
    DURATION = "number string", float
    TIME_OR_DELAY = "string number", datetime | float
    TASK_IDS = "array integer", tuple[int, ...]

    def __init__(self, json_types: str, python_type: type) -> None:
        self.json_types = json_types
        self.python_type = python_type


@dataclass(frozen=True)
class Option:
    """Declares an option or a setting. Calling it validates a value."""

    validator: validators.Validator
    default: object = None
    # Whether `BGTASKS` can change the default, under the option's name in capitals.
    setting: bool = False

    def __call__(self, value: object, what: str) -> object:
        return self.validator(value, what)


@dataclass(frozen=True, kw_only=True)
class CallOption(Option):
    """Declares an option of `using()`, which is also a field of the API and a command's flag."""

    format: Format
    help: str
    # Whether the value goes into the task's `StoredOptions`, for the worker to read.
    stored: bool = False
    # Whether `using()` takes False, to switch off what the decorator or a setting gave.
    can_be_off: bool = False

    def in_using(self, value: object, what: str) -> object:
        """Validate a value for `using()`, where None stands for the default."""
        if value is None or (value is False and self.can_be_off):
            return value
        return self.validator(value, what)


class NamedTask(Protocol):
    """A `BackgroundTask`, of which an option needs only the name."""

    name: str


class SharedOptions(TypedDict, total=False):
    """The options that both the decorator and `using()` take."""

    queue_name: Annotated[
        str | None,
        CallOption(
            validators.queue_name,
            default="default",
            setting=True,
            format=Format.STRING,
            help="The queue.",
        ),
    ]
    priority: Annotated[
        int | None,
        CallOption(
            validators.priority,
            default=0,
            setting=True,
            format=Format.INTEGER_OR_NAME,
            help="From -100 to 100, or LOW, MEDIUM or HIGH.",
        ),
    ]
    retries: Annotated[
        int | None,
        CallOption(
            validators.whole_number(0),
            default=3,
            setting=True,
            stored=True,
            format=Format.INTEGER,
            help="Further attempts after the first.",
        ),
    ]
    timeout: Annotated[
        Duration | None,
        CallOption(
            validators.optional(validators.positive_seconds),
            setting=True,
            stored=True,
            can_be_off=True,
            format=Format.DURATION,
            help='For each attempt: seconds, or text such as "5m".',
        ),
    ]
    unique: Annotated[
        bool | str | None,
        CallOption(
            validators.flag_or_template,
            default=False,
            format=Format.BOOLEAN_OR_STRING,
            help='true, false or a template such as "{order_id}".',
        ),
    ]
    debounce: Annotated[
        Duration | None,
        CallOption(
            validators.optional(validators.positive_seconds),
            stored=True,
            can_be_off=True,
            format=Format.DURATION,
            help="Run it this long after the last of a burst of equal calls.",
        ),
    ]
    debounce_max: Annotated[
        Duration | None,
        CallOption(
            validators.optional(validators.positive_seconds),
            stored=True,
            can_be_off=True,
            format=Format.DURATION,
            help="Run it this long after the first call of a burst, at the latest.",
        ),
    ]
    limit_key: Annotated[
        str | Literal[False] | None,
        CallOption(
            validators.optional(validators.text(1000)),
            stored=True,  # The key is filled in again when the arguments are corrected.
            can_be_off=True,
            format=Format.STRING,
            help='A template such as "{account_id}".',
        ),
    ]
    fair_key: Annotated[
        str | Literal[False] | None,
        CallOption(
            validators.optional(validators.text(1000)),
            stored=True,  # As for `limit_key`.
            can_be_off=True,
            format=Format.STRING,
            help='Take turns by this template, such as "{customer_id}".',
        ),
    ]
    on_failure: Annotated[
        NamedTask | str | Literal[False] | None,
        CallOption(
            validators.optional(validators.task_or_name),
            can_be_off=True,
            format=Format.STRING,
            help="The name of a task to enqueue with this one, if this one fails.",
        ),
    ]
    on_end: Annotated[
        NamedTask | str | Literal[False] | None,
        CallOption(
            validators.optional(validators.task_or_name),
            can_be_off=True,
            format=Format.STRING,
            help="The name of a task to enqueue with this one, however this one ends.",
        ),
    ]


class DecoratorOptions(SharedOptions, total=False):
    """The options of `@background_task`."""

    name: Annotated[str, Option(validators.task_name)]
    aliases: Annotated[Sequence[str], Option(validators.list_of(validators.task_name), default=())]
    backoff: Annotated[
        Duration | Callable[[int], Duration],
        Option(validators.seconds_or_function, default=30, setting=True),
    ]
    retry_on: Annotated[
        type[BaseException] | tuple[type[BaseException], ...],
        Option(validators.exception_classes, default=Exception, setting=True),
    ]
    retry_on_false: Annotated[bool, Option(validators.flag, default=False, setting=True)]
    expires: Annotated[Duration | None, Option(validators.optional(validators.positive_seconds))]
    atomic: Annotated[bool, Option(validators.flag, default=False)]
    on_crash: Annotated[Literal["retry", "fail"], Option(validators.crash_policy, default="retry")]
    keep: Annotated[Duration, Option(to_seconds, default=timedelta(days=7), setting=True)]
    concurrency: Annotated[int | None, Option(validators.optional(validators.whole_number(1)))]
    rate: Annotated[str | Sequence[str] | None, Option(validators.optional(validators.rates))]
    limit_name: Annotated[str | None, Option(validators.optional(validators.limit_name))]
    cron: Annotated[str | None, Option(validators.optional(cron.clean))]
    every: Annotated[Duration | None, Option(validators.optional(validators.interval))]
    api: Annotated[bool, Option(validators.flag, default=False)]


_WHEN = 'an ISO 8601 time, or a delay such as 90, "5m" or "PT5M".'


class UsingOptions(SharedOptions, total=False):
    """The options of `using()`."""

    run_after: Annotated[
        datetime | Duration | None,
        CallOption(
            validators.optional(validators.moment),
            format=Format.TIME_OR_DELAY,
            help=f"Start it no sooner than this: {_WHEN}",
        ),
    ]
    expires: Annotated[
        datetime | Duration | None,
        CallOption(
            validators.optional(validators.moment),
            can_be_off=True,
            format=Format.TIME_OR_DELAY,
            help=f"Cancel it if it has not started by this: {_WHEN}",
        ),
    ]
    depends_on: Annotated[
        Iterable[Model | int] | Model | int | None,
        CallOption(
            validators.optional(validators.task_ids),
            format=Format.TASK_IDS,
            help="Wait for the tasks with these ids to succeed.",
        ),
    ]
    even_if_failed: Annotated[
        bool | None,
        CallOption(
            validators.flag,
            default=False,
            stored=True,
            format=Format.BOOLEAN,
            help="Wait for those tasks only to end.",
        ),
    ]
    title: Annotated[
        str | None,
        CallOption(
            validators.text(validators.NAME_LENGTH),
            format=Format.STRING,
            help="A title for people.",
        ),
    ]
    description: Annotated[
        str | None,
        CallOption(validators.text(10_000), format=Format.STRING, help="A description for people."),
    ]
    ref: Annotated[
        Model | str | None,
        CallOption(
            validators.optional(validators.ref),
            format=Format.STRING,
            help="A reference to find it by.",
        ),
    ]


OptionT = TypeVar("OptionT", bound=Option)


def declared_in(declarations: type, kind: type[OptionT]) -> dict[str, OptionT]:
    """Return the `Option` in each of a class's annotations, by name."""
    found = {}
    for name, hint in get_type_hints(declarations, include_extras=True).items():
        option = getattr(hint, "__metadata__", [None])[0]
        if not isinstance(option, kind):
            raise TypeError(f"Declare {name} as Annotated[its type, {kind.__name__}(...)].")
        found[name] = option
    return found


DECORATOR = declared_in(DecoratorOptions, Option)
USING = declared_in(UsingOptions, CallOption)
STORED = {name: option for name, option in USING.items() if option.stored}
USING_VALIDATORS = {name: option.in_using for name, option in USING.items()}
# The options that name a task to enqueue when this one ends.
HOOKS = ("on_failure", "on_end")
