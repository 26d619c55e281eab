"""The `BGTASKS` setting: its defaults, and the rule for each key."""

from collections.abc import Callable, Mapping
from typing import Any

from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed

from django_bgtasks import options
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.options import Rule, optional, positive_seconds, whole_number
from django_bgtasks.scheduling.durations import to_seconds

DAY = 86400


def _alias(value: object, what: str) -> object:
    if not isinstance(value, str) or value not in django_settings.DATABASES:
        hint = options.suggest(value, django_settings.DATABASES)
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
        pairs = [_weighted(options.text(1000)(item, what), what) for item in value]
    elif isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        raise TypeError(f'{what} must look like "critical:3,default:1", not {value!r}.')
    weights = {
        options.queue_name(name, what): _weight(weight, f"the weight of {name!r} in {what}")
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


def _prefetch(value: object, what: str) -> int | str:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    count: int = whole_number(1, 100_000)(value, f'{what}, unless it is "auto",')
    return count


_dotted_paths = options.list_of(options.task_name)
_decorator = options.DECORATOR

KEYS: dict[str, tuple[Any, Rule]] = {
    "DATABASE": (None, optional(_alias)),
    "DIRECT_DATABASE": (None, optional(_alias)),
    "IMPORTS": ((), _dotted_paths),
    "MIDDLEWARE": ((), _dotted_paths),
    "SCHEDULES": ({}, _mapping),
    "MAX_PAYLOAD": (1024 * 1024, whole_number(1)),
    "NOTIFY": (True, options.flag),
    "METRICS_TOKEN": (None, optional(_secret)),
    # Defaults of the decorator's options.
    "QUEUE_NAME": ("default", _decorator["queue_name"]),
    "PRIORITY": (0, _decorator["priority"]),
    "RETRIES": (3, _decorator["retries"]),
    "BACKOFF": (30, _decorator["backoff"]),
    "RETRY_ON": ((Exception,), _decorator["retry_on"]),
    "RETRY_ON_FALSE": (False, _decorator["retry_on_false"]),
    "TIMEOUT": (None, _decorator["timeout"]),
    "KEEP": (7 * DAY, _decorator["keep"]),
    "KEEP_FAILED": (None, optional(to_seconds)),
    # Defaults of the worker's flags.
    "QUEUES": (None, optional(_queue_weights)),
    "PROCESSES": (1, whole_number(1, 1000)),
    "THREADS": (8, whole_number(1, 1000)),
    "ASYNC_TASKS": (100, whole_number(1, 10_000)),
    "PREFETCH": ("auto", _prefetch),
    "GRACE": (25, to_seconds),
    "MAX_TASKS": (None, optional(whole_number(1))),
    "MAX_MEMORY": (None, optional(whole_number(1))),
    "PIDFILE": (None, optional(_path)),
    "LOGFILE": (None, optional(_path)),
    "BURST": (False, options.flag),
    "RELOAD": (False, options.flag),
    # Timing.
    "IDLE_SLEEP": (0.1, positive_seconds),
    "MAX_IDLE_SLEEP": (1, positive_seconds),
    "DEAD_AFTER": (15, positive_seconds),
    "RECOVERY_DELAY": (0, to_seconds),
    "STUCK_AFTER": (600, positive_seconds),
    "UNKNOWN_AFTER": (3600, to_seconds),
}
RULES = {key: rule for key, (_, rule) in KEYS.items()}


class Settings:
    """Reads each key once, on first use. Durations come out in seconds."""

    DATABASE: str | None
    DIRECT_DATABASE: str | None
    IMPORTS: tuple[str, ...]
    MIDDLEWARE: tuple[str, ...]
    SCHEDULES: Mapping[str, Any]
    MAX_PAYLOAD: int
    NOTIFY: bool
    METRICS_TOKEN: str | None
    KEEP: float
    KEEP_FAILED: float | None
    IDLE_SLEEP: float
    MAX_IDLE_SLEEP: float
    DEAD_AFTER: float
    RECOVERY_DELAY: float
    STUCK_AFTER: float
    UNKNOWN_AFTER: float

    def __getattr__(self, key: str) -> Any:
        if key not in KEYS:
            raise AttributeError(key)
        value = getattr(django_settings, "BGTASKS", {}).get(key, KEYS[key][0])
        try:
            self.__dict__.update(options.clean({key: value}, RULES, "BGTASKS"))
        except InvalidOption as error:
            raise ImproperlyConfigured(error) from None
        return self.__dict__[key]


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
