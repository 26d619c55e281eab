"""Formats durations, counts and stored values as short text."""

from pprint import pformat

from django.utils.formats import number_format
from django.utils.translation import gettext as _

_MAX_VALUE_LENGTH = 10_000


def duration(seconds: float) -> str:
    """Return text such as "340 ms", "4.2 s", "12 min" or "3 h 5 min"."""
    if seconds < 0.9995:
        return _("%s ms") % _rounded(max(seconds, 0) * 1000)
    if seconds < 59.5:
        return _("%s s") % _rounded(seconds)
    minutes = round(seconds / 60)
    if minutes < 60:
        return _("%s min") % minutes
    if minutes < 24 * 60:
        large, small, units = *divmod(minutes, 60), (_("%s h"), _("%s min"))
    else:
        large, small, units = *divmod(round(minutes / 60), 24), (_("%s d"), _("%s h"))
    return units[0] % large + (f" {units[1] % small}" if small and large < 10 else "")


def relative(seconds_ahead: float) -> str:
    """Return text such as "in 12 min", "now" or "12 min ago"."""
    if abs(seconds_ahead) < 1:
        return _("now")
    span = duration(round(abs(seconds_ahead)))
    return (_("in %s") if seconds_ahead > 0 else _("%s ago")) % span


def number(value: float, is_capped: bool = False) -> str:
    """Return text such as "1,200", or "50,000+" if counting stopped there."""
    whole = number_format(round(value), use_l10n=True, force_grouping=True)
    return whole + "+" * is_capped


def value(stored: object) -> str:
    """Return a value's `repr`, truncated if it is long."""
    try:
        text = repr(stored)
    except ValueError:
        return _("The value has a number too long to show.")
    if len(text) > _MAX_VALUE_LENGTH:
        rest = number(len(text) - _MAX_VALUE_LENGTH)
        return text[:_MAX_VALUE_LENGTH] + " " + _("… and %s more characters") % rest
    return text if isinstance(stored, str) else pformat(stored, width=72, sort_dicts=False)


def _rounded(value: float) -> str:
    tenths = round(value, 1)
    return number_format(tenths if value < 10 and tenths % 1 else round(value), use_l10n=True)
