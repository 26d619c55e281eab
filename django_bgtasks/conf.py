"""Declares the keys of the `BGTASKS` setting, and reads them lazily."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed

from django_bgtasks import options, validators
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.options import Option
from django_bgtasks.scheduling.durations import to_seconds
from django_bgtasks.validators import flag, optional, positive_seconds, whole_number


def _alias(value: object, what: str) -> object:
    if not isinstance(value, str) or value not in django_settings.DATABASES:
        hint = validators.suggest(value, django_settings.DATABASES)
        raise ValueError(f"{what} is {value!r}, which is not an alias in DATABASES. {hint}")
    return value


def _mapping(value: object, what: str) -> object:
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be a dict, not {value!r}.")
    return value


def _path(value: object, what: str) -> str:
    return str(value)


def _secret(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not a {type(value).__name__}.")
    return value.strip()


_weight = whole_number(1, 10_000)


def _queue_weights(value: object, what: str) -> dict[str, int]:
    """Read "critical:3,default", a list of such items, or a dict of names and weights."""
    if isinstance(value, str):
        value = [item for item in value.split(",") if item.strip()]
    if isinstance(value, list | tuple):
        pairs = [_weighted(validators.text(1000)(item, what), what) for item in value]
    elif isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        raise TypeError(f'{what} must look like "critical:3,default:1", not {value!r}.')
    weights = {
        validators.queue_name(name, what): _weight(weight, f"the weight of {name!r} in {what}")
        for name, weight in pairs
    }
    if not pairs or len(weights) < len(pairs):
        raise ValueError(f"{what} must name at least one queue, and each once, not {value!r}.")
    return weights


def _weighted(item: str, what: str) -> tuple[str, int]:
    name, colon, weight = item.rpartition(":")
    if not colon:
        return item, 1
    if not weight.strip().isdecimal():
        raise ValueError(f'{what}: the weight in {item!r} must be a whole number, as in "mail:3".')
    return name, int(weight)


def _queue_names(value: object, what: str) -> tuple[str, ...]:
    """Read "video,report-*", or a list of such items."""
    if isinstance(value, str):
        value = [item for item in value.split(",") if item.strip()]
    return validators.list_of(validators.queue_name)(value, what)


def _prefetch(value: object, what: str) -> int | str:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    return whole_number(1, 100_000)(value, f'{what}, unless it is "auto",')


_dotted_paths = validators.list_of(validators.task_name)


class Settings:
    """The validated settings. Each is read once, on first use, and durations come out in seconds.

    The settings that give a task option its default are declared with that option, in `options`.
    """

    DATABASE: Annotated[str | None, Option(optional(_alias))]
    DIRECT_DATABASE: Annotated[str | None, Option(optional(_alias))]
    IMPORTS: Annotated[tuple[str, ...], Option(_dotted_paths, default=())]
    MIDDLEWARE: Annotated[tuple[str, ...], Option(_dotted_paths, default=())]
    SCHEDULES: Annotated[Mapping[str, Any], Option(_mapping, default={})]
    MAX_PAYLOAD: Annotated[int, Option(whole_number(1), default=1024 * 1024)]
    NOTIFY: Annotated[bool, Option(flag, default=True)]
    EAGER: Annotated[bool, Option(flag, default=False)]
    METRICS_TOKEN: Annotated[str | None, Option(optional(_secret))]
    KEEP_FAILED: Annotated[float | None, Option(optional(to_seconds))]

    # The defaults of the worker's flags.
    QUEUES: Annotated[dict[str, int] | None, Option(optional(_queue_weights))]
    EXCLUDE_QUEUES: Annotated[tuple[str, ...], Option(_queue_names, default=())]
    PROCESSES: Annotated[int, Option(whole_number(1, 1000), default=1)]
    THREADS: Annotated[int, Option(whole_number(1, 1000), default=8)]
    ASYNC_TASKS: Annotated[int, Option(whole_number(1, 10_000), default=100)]
    PREFETCH: Annotated[int | Literal["auto"], Option(_prefetch, default="auto")]
    GRACE: Annotated[float, Option(to_seconds, default=25)]
    MAX_TASKS: Annotated[int | None, Option(optional(whole_number(1)))]
    MAX_MEMORY: Annotated[int | None, Option(optional(whole_number(1)))]
    PIDFILE: Annotated[str | None, Option(optional(_path))]
    LOGFILE: Annotated[str | None, Option(optional(_path))]
    BURST: Annotated[bool, Option(flag, default=False)]
    RELOAD: Annotated[bool, Option(flag, default=False)]

    # Timing.
    IDLE_SLEEP: Annotated[float, Option(positive_seconds, default=0.1)]
    MAX_IDLE_SLEEP: Annotated[float, Option(positive_seconds, default=1)]
    DEAD_AFTER: Annotated[float, Option(positive_seconds, default=15)]
    RECOVERY_DELAY: Annotated[float, Option(to_seconds, default=0)]
    STUCK_AFTER: Annotated[float, Option(positive_seconds, default=600)]
    UNKNOWN_AFTER: Annotated[float, Option(to_seconds, default=3600)]

    def __getattr__(self, key: str) -> object:
        if key not in KEYS:
            raise AttributeError(key)
        value = getattr(django_settings, "BGTASKS", {}).get(key, KEYS[key].default)
        try:
            self.__dict__.update(validators.clean({key: value}, KEYS, "BGTASKS"))
        except InvalidOption as error:
            raise ImproperlyConfigured(error) from None
        return self.__dict__[key]


KEYS = options.declared_in(Settings, Option) | {
    name.upper(): option for name, option in options.DECORATOR.items() if option.setting
}
settings = Settings()

_resets: list[Callable[[], object]] = [settings.__dict__.clear]


def on_change(reset: Callable[[], object]) -> None:
    """Call `reset` when a test overrides settings, to drop what was derived from them."""
    _resets.append(reset)


def _reset(setting: str, **kwargs: object) -> None:
    if setting in ("BGTASKS", "DATABASE_ROUTERS"):
        for reset in _resets:
            reset()


setting_changed.connect(_reset)
