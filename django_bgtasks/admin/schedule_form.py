"""Defines the admin's form for adding and changing a schedule."""

import json
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec
from django import forms
from django.core.exceptions import ValidationError
from django.utils.translation import gettext_lazy as _

from django_bgtasks import codec, registry
from django_bgtasks.admin.schedule_fields import ShownField, in_zone, local_time, read_time, zone_of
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

_RULE_FIELDS = ("cron", "every", "at", "timezone", "start_at", "end_at")
TIMING_FIELDS = (*_RULE_FIELDS, "max_runs")
# The fields of a group give each other their meaning, so two people's edits to one are not merged.
_GROUPS = (
    ("name",),
    ("task_name", "args", "kwargs"),
    ("options",),
    _RULE_FIELDS,
    ("max_runs",),
    ("overlap",),
)
_TIME_FIELDS = ("at", "start_at", "end_at")
_EMPTY_ARGUMENTS = {"args": "[]", "kwargs": "{}"}
_CODE_ATTRS = {"class": "bgt-code", "spellcheck": "false", "autocomplete": "off"}
_JSON_INPUT = forms.Textarea({"rows": 2, **_CODE_ATTRS})
# Times and numbers are typed as text, as a browser sends a half-filled input of their own as empty.
_TIME_INPUT = forms.TextInput(
    {"class": "bgt-time", "placeholder": _("YYYY-MM-DD HH:MM"), "autocomplete": "off"}
)


def _optional(
    label: "StrOrPromise", widget: forms.Widget, help_text: "StrOrPromise" = ""
) -> forms.CharField:
    return forms.CharField(label=label, widget=widget, help_text=help_text, required=False)


class ScheduleForm(_ModelForm):
    """Edits a schedule, with times in the schedule's own zone and secret arguments masked.

    It saves only the fields that were edited on the page, which may have been open for a while.
    """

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
    every = _optional(_("Or every"), forms.TextInput(), _("Such as “30s”, “1h 30m” or “1 week”."))
    at = _optional(_("Or once at"), _TIME_INPUT)
    run_at_once = forms.BooleanField(
        label=_("Run it at once"), required=False, widget=forms.HiddenInput
    )
    timezone = _optional(
        _("Time zone"),
        forms.Select(),
        _("Applies to the cron rule and to every time on this form."),
    )
    start_at = _optional(_("Start"), _TIME_INPUT, _("An interval is counted from this time."))
    end_at = _optional(_("End"), _TIME_INPUT)
    shown = ShownField(required=False)

    class Meta:
        model = Schedule
        fields = ("name", "task_name", "options", *TIMING_FIELDS, "overlap")
        labels = {"max_runs": _("Maximum runs")}
        widgets = {"max_runs": forms.TextInput({"inputmode": "numeric"})}
        help_texts = {
            "overlap": _("If this is off, a run is skipped while the previous one is unfinished.")
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial = {**self.initial, **_initial_text(self.instance)}
        # The read-only page has no fields.
        if "task_name" not in self.fields:
            return
        self.fields["task_name"].widget.choices = _task_choices(self.instance.task_name)
        zones = timetable.zone_names().values()
        self.fields["timezone"].widget.choices = [(zone, zone) for zone in zones]
        stored = {name: self.initial.get(name) for group in _GROUPS for name in group}
        self.initial["shown"] = json.dumps(stored)
        self._conflicts = self._merge(stored) if self.is_bound and self.instance.pk else []
        if self.data.get("run_at_once"):
            self.fields["run_at_once"].widget = forms.CheckboxInput()

    def _merge(self, stored: dict[str, object]) -> list[str]:
        """Take over what others have saved since the page was made. Return what conflicts."""
        try:
            shown = stored | json.loads(self.data["shown"])
        except (KeyError, TypeError, ValueError):
            return []
        data, conflicts = dict(self.data.items()), []

        def differs(name: str, values: dict[str, object]) -> bool:
            return self.fields[name].has_changed(values[name], self[name].data)

        for group in _GROUPS:
            edited = [name for name in group if differs(name, shown)]
            outdated = [n for n in group if shown[n] != stored[n] and differs(n, stored)]
            data |= {name: stored[name] for name in outdated if name not in edited}
            conflicts += outdated if edited else []
        # Once a conflict has been shown, saving again goes ahead.
        self.data = data | {"shown": self.initial["shown"]}
        return conflicts

    def clean(self) -> dict[str, object]:
        super().clean()
        data = self.cleaned_data
        labels = {name: f"“{field.label}”" for name, field in self.fields.items()}
        for name in ("options", *_TIME_FIELDS):
            try:
                data[name] = self._parse(name, data.get(name, ""))
            except ValueError as error:
                self.add_error(name, str(error))
        try:
            self._set_arguments()
        except InvalidOption as error:
            message = re.sub(r"^(kw)?args\b", lambda name: labels[name[0]], str(error))
            self.add_error(error.option, message)
        try:
            # A missing name or task has its error already.
            data |= timetable.clean({"name": "-", "task_name": "-"} | data, labels)
        except ValidationError as error:
            for name, messages in error.message_dict.items():
                if not (self.has_error(name) or (name == "cron" and self.has_error("at"))):
                    self.add_error(name, messages[0])
        for name in self._conflicts:
            notice = _(
                "Since you opened this page, someone has changed this to “%s”. "
                "Check the form, and save again to go ahead."
            )
            self.add_error(name, notice % (self.initial.get(name) or ""))
        return data

    def _post_clean(self) -> None:
        # Django has no public way to skip the model's validation, which would repeat the errors.
        if self.errors:
            return
        was_due_at = self.instance.is_due and self.instance.at
        super()._post_clean()  # type: ignore[misc]
        if self.errors or self.cleaned_data["run_at_once"]:
            return
        saved = self.instance.preview()
        if saved.at and saved.is_due and saved.at != was_due_at:
            self.fields["run_at_once"].widget = forms.CheckboxInput()
            self.add_error("at", _("This time has passed. Change it, or tick “Run it at once”."))

    def _parse(self, name: str, text: str) -> object:
        if not text:
            return None
        if name == "options":
            return times.in_options(arguments.load(text, dict[str, object]))
        try:
            zone = timetable.zone_name(self.cleaned_data.get("timezone") or None, "timezone")
        except ValueError:
            zone = "UTC"
        typed, stored = read_time(text), getattr(self.instance, name)
        # An unedited time is kept exactly, as the form drops its microseconds and its UTC offset.
        # One that has passed does not move with the zone, which could bring it round again.
        if stored and typed == read_time(self.initial[name]):
            if zone == self.initial["timezone"] or clock.aware(stored) <= clock.now():
                return stored
        return typed if typed.tzinfo else in_zone(typed, zone)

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


def _initial_text(schedule: Schedule) -> dict[str, str]:
    initial = {
        "timezone": zone_of(schedule),
        "every": timetable.as_text(schedule.every) if schedule.every else "",
        "options": codec.encode(schedule.options) if schedule.options else "",
    }
    for name in _TIME_FIELDS:
        value = getattr(schedule, name)
        local = value and local_time(schedule, value).replace(tzinfo=None, microsecond=0)
        initial[name] = str(local).removesuffix(":00") if local else ""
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
