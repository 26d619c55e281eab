"""The form for a schedule. Its times are in the schedule's zone, and its secrets stay hidden."""

from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo

from django import forms
from django.core.exceptions import ValidationError
from django.utils.dateparse import parse_datetime
from django.utils.translation import gettext_lazy as _

from django_bgtasks import codec, registry
from django_bgtasks.codec.secrets import MASK
from django_bgtasks.codec.tags import TAG
from django_bgtasks.db import clock
from django_bgtasks.exceptions import InvalidOption, Undecodable
from django_bgtasks.models import Schedule
from django_bgtasks.presentation import arguments, masking
from django_bgtasks.scheduling import times, timetable

if TYPE_CHECKING:
    _ModelForm = forms.ModelForm[Schedule]
else:
    _ModelForm = forms.ModelForm

TIMING = ("cron", "every", "at", "timezone", "start_at", "end_at", "max_runs")
_TIMES = ("at", "start_at", "end_at")
_CALL = {"args": "[]", "kwargs": "{}"}
_AS_CODE = {"class": "bgt-code", "spellcheck": "false", "autocomplete": "off"}


def _text(label: Any, help_text: Any, widget: forms.Widget, **more: Any) -> forms.CharField:
    return forms.CharField(label=label, help_text=help_text, widget=widget, required=False, **more)


def _json(label: Any, help_text: Any) -> forms.CharField:
    return _text(label, help_text, forms.Textarea({"rows": 2, **_AS_CODE}))


def _time(label: Any, help_text: Any = "") -> forms.CharField:
    picker = forms.TextInput({"type": "datetime-local", "step": 1})
    return _text(label, help_text, picker, max_length=50)


class ScheduleForm(_ModelForm):
    task_name = forms.CharField(label=_("Task"), widget=forms.Select)
    args = _json(_("Arguments"), _('A JSON list, such as [7, "weekly"].'))
    kwargs = _json(
        _("Keyword arguments"),
        _('A JSON object, such as {"user_id": 7}. Asterisks keep a hidden value.'),
    )
    options = _json(_("Options"), _('What using() takes, such as {"priority": "high"}.'))
    cron = _text(
        _("Cron"),
        _("Minute, hour, day, month and weekday, as in “0 9 * * MON-FRI”. Seconds may go first."),
        forms.TextInput(_AS_CODE),
    )
    every = _text(_("Or every"), _("Such as “30s”, “5 minutes” or “1h 30m”."), forms.TextInput())
    at = _time(_("Or once at"))
    timezone = _text(_("Time zone"), _("For the rule, and for each time here."), forms.Select())
    start_at = _time(_("Start"), _("An interval counts from here."))
    end_at = _time(_("End"))

    class Meta:
        model = Schedule
        fields = ("name", "task_name", "options", *TIMING, "overlap")
        help_texts = {"overlap": _("Otherwise a tick is skipped until the last run has ended.")}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        row = self.instance
        self.initial = {**self.initial, **_as_text(row)}
        for name, choices in [("task_name", _tasks(row.task_name)), ("timezone", _zones())]:
            if name in self.fields:
                self.fields[name].widget.choices = choices

    def clean(self) -> dict[str, Any]:
        super().clean()
        given = self.cleaned_data
        for name in ("options", *_TIMES):
            try:
                given[name] = self._read(name, given.get(name, ""))
            except ValueError as error:
                self.add_error(name, str(error))
        try:
            self._take_arguments()
        except InvalidOption as error:
            self.add_error(error.option, str(error))
        try:
            # What is missing has its error already.
            stand_ins = {"name": "-", "task_name": "-"}
            return given | timetable.clean(stand_ins | given)
        except ValidationError as error:
            for name, messages in error.message_dict.items():
                if not (self.has_error(name) or (name == "cron" and self.has_error("at"))):
                    self.add_error(name, messages[0])
            return given

    def _post_clean(self) -> None:
        # The model would only repeat, or stumble over, what is known to be wrong.
        if not self.errors:
            super()._post_clean()  # type: ignore[misc]

    def _read(self, name: str, text: str) -> Any:
        if not text:
            return None
        if name == "options":
            return times.in_options(arguments.load(text, dict[str, Any]))
        try:
            zone = timetable.zone_name(self.cleaned_data.get("timezone") or None, "timezone")
        except ValueError:
            zone = "UTC"
        typed = parse_datetime(text.upper())
        if typed is None:
            raise ValueError(_("Give a date and a time, such as 2030-01-31 09:00."))
        # The form shows neither fractions of a second nor which pass of a repeated hour it is.
        if zone == self.initial["timezone"] and typed.isoformat() == self.initial[name]:
            return getattr(self.instance, name)
        return typed if typed.tzinfo else _in_zone(typed, ZoneInfo(zone))

    def _take_arguments(self) -> None:
        given, row = self.cleaned_data, self.instance
        definition = registry.lookup(given.get("task_name", ""))
        is_untouched = row.pk and {"task_name", *_CALL}.isdisjoint(self.changed_data)
        if definition is None or is_untouched or not given.keys() >= _CALL.keys():
            return
        texts = {name: self._unmasked(name, given[name] or _CALL[name]) for name in _CALL}
        row.args, row.kwargs = arguments.from_json(definition, **texts, read=_read_argument)

    def _unmasked(self, name: str, text: str) -> str:
        if MASK not in text:
            return text
        try:
            arguments.load(text)
            stored = codec.decode_call(self.instance.payload, fetch=False)[name == "kwargs"]
            # Under another task's parameter names, a secret might show.
            original = [] if "task_name" in self.changed_data else [stored]
            return codec.encode(masking.unmask(codec.decode(text, fetch=False), *original))
        except ValueError as error:
            raise InvalidOption(str(error), name) from None


def _read_argument(parameter: arguments.Parameter, raw: Any) -> Any:
    """A value that JSON lacks is shown with the codec's tag, and read back by it."""
    text = bytes(raw).decode()
    return codec.decode(text) if f'"{TAG}"' in text else parameter.from_json(text)


def _in_zone(naive: datetime, zone: ZoneInfo) -> datetime:
    local = naive.replace(tzinfo=zone)
    if local.utcoffset() != local.replace(fold=1).utcoffset():
        raise ValueError(
            _("The clocks change then, so that time comes twice or never. Choose another, or UTC.")
        )
    return local


def _as_text(row: Schedule) -> dict[str, str]:
    zone = timetable.zone_names().get(row.timezone.casefold()) or timetable.zone_name(None, "")
    shown = {
        "timezone": zone,
        "every": timetable.as_text(row.every) if row.every else "",
        "options": codec.encode(row.options) if row.options else "",
    }
    for name in _TIMES:
        value = getattr(row, name)
        local = value and clock.aware(value).astimezone(ZoneInfo(zone))
        shown[name] = local.strftime("%Y-%m-%dT%H:%M:%S") if local else ""
    with suppress(Undecodable):
        for name, value in zip(_CALL, masking.call(row.task_name, row.payload), strict=True):
            shown[name] = codec.encode(value) if value else ""
    return shown


def _tasks(current: str) -> list[tuple[str, str]]:
    registry.discover()
    known = {
        each.name: f"{each.name}({', '.join(each.signature.parameters)})"
        for each in registry.definitions()
    }
    return list(({current: current or "---------"} | known).items())


def _zones() -> list[tuple[str, str]]:
    return [(name, name) for name in timetable.zone_names().values()]
