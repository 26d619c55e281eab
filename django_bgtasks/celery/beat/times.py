"""Turns one of Celery's schedules into the fields of a `Schedule` that ticks at the same times."""

from collections.abc import Collection
from itertools import groupby

from celery import schedules

from django_bgtasks.scheduling.beat_rules import PREFIX


def fields_for(when: schedules.BaseSchedule) -> dict[str, object]:
    """Return `cron` or `every`, with `timezone`. Raise `ValueError` if no schedule can match."""
    # A subclass, or a `nowfun`, can put the ticks anywhere.
    if when.nowfun is not None:
        raise ValueError("It has a `nowfun`, which a schedule cannot call.")
    if type(when) is schedules.crontab:
        return {"cron": crontab_rule(when), "timezone": str(when.tz)}
    if type(when) is not schedules.schedule:
        raise ValueError(f"No schedule can follow a {type(when).__name__!r}.")
    if when.relative and when.seconds >= 1:
        return {"cron": f"{PREFIX}relative {when.seconds:.15g}", "timezone": str(when.tz)}
    return {"every": when.run_every}


def crontab_rule(when: schedules.crontab) -> str:
    """Write the rule from the values that Celery has parsed, as its syntax is not quite cron's."""
    fields = [
        _field(when.minute, range(60)),
        _field(when.hour, range(24)),
        _field(when.day_of_month, range(1, 32)),
        _field(when.month_of_year, range(1, 13)),
        _field(when.day_of_week, range(7)),
    ]
    return PREFIX + " ".join(fields)


def _field(chosen: Collection[int], possible: range) -> str:
    values = sorted(chosen)
    if len(values) > 2 and values == list(possible[:: (step := values[1] - values[0])]):
        return "*" if step == 1 else f"*/{step}"
    # Consecutive values are all equally far from their positions.
    runs = [list(run) for _, run in groupby(values, lambda value: value - values.index(value))]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
