"""Reads and writes the times and the hidden state of the schedule form."""

import re
from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

from django import forms
from django.utils.dateparse import parse_datetime
from django.utils.translation import gettext as _

from django_bgtasks.db import clock
from django_bgtasks.models import Schedule
from django_bgtasks.scheduling import timetable

# The forms in which the preview of the next runs prints a time, less its comma and its zone.
_PRINTED = [f"{day}%d %b %Y %H:%M{seconds}" for day in ("", "%a ") for seconds in ("", ":%S")]


class ShownField(forms.CharField):
    """Carries what the other fields held when the page was made, as JSON."""

    widget = forms.HiddenInput

    def has_changed(self, initial: object, data: object) -> bool:
        return False


def zone_of(schedule: Schedule) -> str:
    """Return the name of the schedule's zone, or of the project's if it has no valid one."""
    return timetable.zone_names().get(schedule.timezone.casefold()) or timetable.zone_name(None, "")


def local_time(schedule: Schedule, time: datetime) -> datetime:
    return clock.aware(time).astimezone(ZoneInfo(zone_of(schedule)))


def read_time(text: str) -> datetime:
    """Read a whole date with its hour and minute, or raise `ValueError`."""
    text = " ".join(text.replace(", ", " ").upper().split())
    for pattern in _PRINTED:
        with suppress(ValueError):
            return datetime.strptime(text, pattern)
    try:
        # Python would take a date alone for midnight.
        is_whole = len(text) <= 50 and re.search(r"[ T]\d\d?:\d\d", text)
        time = parse_datetime(text.replace("/", "-")) if is_whole else None
    except ValueError as error:
        raise ValueError(_("There is no such time: %s.") % error) from None
    if time is None:
        raise ValueError(_("Enter a date and a time, such as 2030-01-31 09:00."))
    return time


def in_zone(naive: datetime, zone: str) -> datetime:
    local = naive.replace(tzinfo=ZoneInfo(zone))
    if local.utcoffset() != local.replace(fold=1).utcoffset():
        raise ValueError(
            _("The clocks change then, so that time occurs twice or never. Pick another, or UTC.")
        )
    return local
