"""Defines the admin's form for adding and changing a schedule."""

from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo

import msgspec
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
    from django_stubs_ext import StrOrPromise

    _ModelForm = forms.ModelForm[Schedule]
else:
    _ModelForm = forms.ModelForm

TIMING_FIELDS = ("cron", "every", "at", "timezone", "start_at", "end_at", "max_runs")
_TIME_FIELDS = ("at", "start_at", "end_at")
_EMPTY_ARGUMENTS = {"args": "[]", "kwargs": "{}"}
_CODE_ATTRS = {"class": "bgt-code", "spellcheck": "false", "autocomplete": "off"}
_JSON_INPUT = forms.Textarea({"rows": 2, **_CODE_ATTRS})
_TIME_INPUT = forms.TextInput({"type": "datetime-local", "step": 1})


def _optional(
    label: "StrOrPromise", widget: forms.Widget, help_text: "StrOrPromise" = ""
) -> forms.CharField:
    return forms.CharField(label=label, widget=widget, help_text=help_text, required=False)


class ScheduleForm(_ModelForm):
    """Edits a schedule, with times in the schedule's own zone and secret arguments masked."""

    task_name = forms.CharField(label=_("Task"), widget=forms.Select)
    args = _optional(_("Arguments"), _JSON_INPUT, _('A JSON list, such as [7, "weekly"].'))
    kwargs = _optional(
        _("Keyword arguments"),
        _JSON_INPUT,
        _('A JSON object, such as {"user_id": 7}. Leave asterisks to keep a hidden value.'),
    )
    options = _optional(
        _("Options"), _JSON_INPUT, _('Options of using() as JSON, such as {"priority": "high"}.')
    )
    cron = _optional(
        _("Cron"),
        forms.TextInput(_CODE_ATTRS),
        _("Minute, hour, day, month and weekday, as in “0 9 * * MON-FRI”. Seconds may go first."),
    )
    every = _optional(
        _("Or every"), forms.TextInput(), _("Such as “30s”, “5 minutes” or “1h 30m”.")
    )
    at = _optional(_("Or once at"), _TIME_INPUT)
    timezone = _optional(
        _("Time zone"),
        forms.Select(),
        _("Applies to the cron rule and to every time on this form."),
    )
    start_at = _optional(_("Start"), _TIME_INPUT, _("An interval is counted from this time."))
    end_at = _optional(_("End"), _TIME_INPUT)

    class Meta:
        model = Schedule
        fields = ("name", "task_name", "options", *TIMING_FIELDS, "overlap")
        labels = {"max_runs": _("Maximum runs")}
        help_texts = {
            "overlap": _("If this is off, a run is skipped while the previous one is unfinished.")
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial = {**self.initial, **_initial_text(self.instance)}
        # The read-only page has no fields.
        if "task_name" in self.fields:
            self.fields["task_name"].widget.choices = _task_choices(self.instance.task_name)
        if "timezone" in self.fields:
            zones = timetable.zone_names().values()
            self.fields["timezone"].widget.choices = [(zone, zone) for zone in zones]

    def clean(self) -> dict[str, object]:
        super().clean()
        data = self.cleaned_data
        for name in ("options", *_TIME_FIELDS):
            try:
                data[name] = self._parse(name, data.get(name, ""))
            except ValueError as error:
                self.add_error(name, str(error))
        try:
            self._set_arguments()
        except InvalidOption as error:
            self.add_error(error.option, str(error))
        try:
            # A missing name or task has its error already.
            placeholders = {"name": "-", "task_name": "-"}
            return data | timetable.clean(placeholders | data)
        except ValidationError as error:
            for name, messages in error.message_dict.items():
                if not (self.has_error(name) or (name == "cron" and self.has_error("at"))):
                    self.add_error(name, messages[0])
            return data

    def _post_clean(self) -> None:
        # Django has no public way to skip the model's validation, which would repeat the errors.
        if not self.errors:
            super()._post_clean()  # type: ignore[misc]

    def _parse(self, name: str, text: str) -> object:
        if not text:
            return None
        if name == "options":
            return times.in_options(arguments.load(text, dict[str, object]))
        try:
            zone = timetable.zone_name(self.cleaned_data.get("timezone") or None, "timezone")
        except ValueError:
            zone = "UTC"
        typed = parse_datetime(text.upper()) if len(text) <= 50 else None
        if typed is None:
            raise ValueError(_("Enter a date and a time, such as 2030-01-31 09:00."))
        # Keep an unedited time exactly, as the form drops its microseconds and its UTC offset.
        if zone == self.initial["timezone"] and typed.isoformat() == self.initial[name]:
            return getattr(self.instance, name)
        return typed if typed.tzinfo else _in_zone(typed, ZoneInfo(zone))

    def _set_arguments(self) -> None:
        data, schedule = self.cleaned_data, self.instance
        definition = registry.lookup(data.get("task_name", ""))
        is_unchanged = schedule.pk and {"task_name", *_EMPTY_ARGUMENTS}.isdisjoint(
            self.changed_data
        )
        if definition is None or is_unchanged or not data.keys() >= _EMPTY_ARGUMENTS.keys():
            return
        texts = {
            name: self._unmasked(name, data[name] or _EMPTY_ARGUMENTS[name])
            for name in _EMPTY_ARGUMENTS
        }
        schedule.args, schedule.kwargs = arguments.from_json(
            definition, **texts, read=_read_argument
        )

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


def _read_argument(parameter: arguments.Parameter, raw: msgspec.Raw) -> object:
    """Read one argument by its annotation, or by the codec if it has the codec's tag."""
    text = bytes(raw).decode()
    return codec.decode(text) if f'"{TAG}"' in text else parameter.from_json(text)


def _in_zone(naive: datetime, zone: ZoneInfo) -> datetime:
    local = naive.replace(tzinfo=zone)
    if local.utcoffset() != local.replace(fold=1).utcoffset():
        raise ValueError(
            _("The clocks change then, so that time occurs twice or never. Pick another, or UTC.")
        )
    return local


def _initial_text(schedule: Schedule) -> dict[str, str]:
    zone = timetable.zone_names().get(schedule.timezone.casefold()) or timetable.zone_name(None, "")
    initial = {
        "timezone": zone,
        "every": timetable.as_text(schedule.every) if schedule.every else "",
        "options": codec.encode(schedule.options) if schedule.options else "",
    }
    for name in _TIME_FIELDS:
        value = getattr(schedule, name)
        local = value and clock.aware(value).astimezone(ZoneInfo(zone))
        initial[name] = local.strftime("%Y-%m-%dT%H:%M:%S") if local else ""
    with suppress(Undecodable):
        for name, value in zip(
            _EMPTY_ARGUMENTS, masking.call(schedule.task_name, schedule.payload), strict=True
        ):
            initial[name] = codec.encode(value) if value else ""
    return initial


def _task_choices(current: str) -> list[tuple[str, str]]:
    registry.discover()
    known = {
        each.name: f"{each.name}({', '.join(each.signature.parameters)})"
        for each in registry.definitions()
    }
    return list(({current: current or "---------"} | known).items())
