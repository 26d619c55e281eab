"""Defines the form behind "Correct and retry", which never shows a masked argument."""

import re
from functools import cached_property
from types import NoneType
from typing import Any

import msgspec
from django import forms
from django.http import QueryDict
from django.utils.translation import gettext as _

from django_bgtasks import codec, registry
from django_bgtasks.codec.secrets import MASK
from django_bgtasks.codec.tags import TAG
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.models import Task
from django_bgtasks.presentation import arguments, masking
from django_bgtasks.store.blocking import limits, turns
from django_bgtasks.store.calls import StoredOptions

_MAX_LINE_LENGTH = 72
# The value of an argument that is left out of the call.
_OMITTED = object()


class ArgumentField(forms.CharField):
    """Edits one argument, as text or else as JSON. Unedited, it cleans to the original value."""

    def __init__(
        self, label: str, parameter: arguments.Parameter | None, value: object, masked: object
    ) -> None:
        self.parameter, self.value = parameter, value
        self.is_text = self._is_text()
        if value is _OMITTED:
            text = ""
        elif self.is_text:
            text = str(masked).replace("\r\n", "\n").strip()
        else:
            encoded = codec.encode(masked)
            text = msgspec.json.format(encoded, indent=2 if len(encoded) > _MAX_LINE_LENGTH else 0)
        rows = min(text.count("\n") + 1 + len(text) // 400, 20)
        widget = forms.Textarea({"rows": rows, "spellcheck": "false", "autocomplete": "off"})
        hint = _("Text") if self.is_text else _("JSON or text")
        super().__init__(label=label, initial=text, required=False, widget=widget, help_text=hint)

    def to_python(self, value: object) -> str:
        return (super().to_python(value) or "").replace("\r\n", "\n")

    def clean(self, value: object) -> object:
        text = super().clean(value)
        if text == self.initial or text == MASK:
            return self.value
        try:
            return self._parse(text) if text else _OMITTED
        except ValueError as error:
            raise forms.ValidationError(str(error)) from None

    @cached_property
    def _kinds(self) -> list[object]:
        try:
            return self.parameter.kinds if self.parameter else [Any]
        except ValueError:
            return [Any]

    def _is_text(self) -> bool:
        """Return whether the box shows the value as it is, and takes what is typed as it is."""
        kinds = [kind for kind in self._kinds if kind is not NoneType]
        if type(self.value) is not str:
            return self.value is _OMITTED and kinds == [str]
        # A browser would not send such characters back as they were.
        if not re.sub(r"\r\n|[\n\t]", "", self.value).isprintable():
            return False
        # Without an annotation, the mistake to correct may be a "7" that should have been 7.
        return kinds == [str] or (kinds == [Any] and not _is_json(self.value))

    def _parse(self, text: str) -> object:
        if self.is_text:
            if MASK in text:
                raise ValueError(_("Leave the asterisks as they were, or type the whole value."))
            return None if text == "null" and NoneType in self._kinds else text
        if (str in self._kinds or type(self.value) is str) and not (MASK in text or _is_json(text)):
            text = msgspec.json.encode(text).decode()
        is_json = text.startswith(("[", "{", '"'))
        if self.parameter and MASK not in text and f'"{TAG}"' not in text:
            return self.parameter.from_json(text) if is_json else self.parameter.from_word(text)
        if not (is_json or MASK in text or _is_json(text)):
            return text
        arguments.load(text)
        edited = codec.decode(text, fetch=False)
        return masking.unmask(edited, *([] if self.value is _OMITTED else [self.value]))


def _is_json(text: str) -> bool:
    try:
        arguments.load(text)
    except ValueError:
        return False
    return True


class ArgumentsForm(forms.Form):
    """Edits a task's arguments. Creating it raises `Undecodable` if they are damaged."""

    def __init__(self, task: Task, data: QueryDict | None = None) -> None:
        super().__init__(data)
        self.task, self.definition = task, registry.lookup(task.name)
        known = arguments.parameters(self.definition) if self.definition else {}
        args, kwargs = codec.decode_call(task.payload, fetch=False)
        # Encoding the same arguments again need not give the stored text.
        self._original_payload = codec.encode_call(args, kwargs)
        masked_args, masked_kwargs = masking.mask_call(task.name, args, kwargs)
        names = masking.parameter_names(task.name, len(args))
        for index, name in enumerate(names):
            self.fields[f"arg-{index}"] = ArgumentField(
                name or f"[{index}]", known.get(name or ""), args[index], masked_args[index]
            )
        unused = [name for name in known if known[name].takes_keyword and name not in names]
        self.arg_count, self.keywords = len(args), list(dict.fromkeys([*kwargs, *unused]))
        for name in self.keywords:
            self.fields[f"keyword-{name}"] = ArgumentField(
                name, known.get(name), kwargs.get(name, _OMITTED), masked_kwargs.get(name)
            )

    def clean(self) -> dict[str, str | None]:
        """Return the new `payload`, and the keys that the new arguments give."""
        if self.errors:
            return {}
        args = [self.cleaned_data[f"arg-{index}"] for index in range(self.arg_count)]
        while args and args[-1] is _OMITTED:
            args.pop()
        if any(value is _OMITTED for value in args):
            raise forms.ValidationError(
                _("A positional argument cannot be empty if a later one is filled in.")
            )
        given = {name: self.cleaned_data[f"keyword-{name}"] for name in self.keywords}
        kwargs = {name: value for name, value in given.items() if value is not _OMITTED}
        try:
            payload = codec.encode_call(args, kwargs)
            if payload == self._original_payload:
                payload = self.task.payload
            return {"payload": payload, **self._check_call(payload)}
        except (TypeError, ValueError) as error:
            raise forms.ValidationError(str(error)) from None

    def _check_call(self, payload: str) -> dict[str, str | None]:
        """Check the call as `enqueue` would, and return its keys."""
        keys = {"limit_key": self.task.limit_key, "fair_key": self.task.fair_key}
        if self.definition is None:
            return keys
        # This also refuses a model instance whose row is gone.
        args, kwargs = codec.decode_call(payload)
        # A task that is retried has no unique key.
        function = self.definition.task.using(unique=False)
        stored = StoredOptions.decode(self.task.terms)
        for option in keys:
            if (template := getattr(stored, option)) is not None:
                try:
                    function = function.using(**{option: template})
                except InvalidOption:
                    # The code has since dropped the limit, or a parameter that the template names.
                    function = function.using(**{option: False})
        call = function.prepare(*args, **kwargs)
        if self.task.limit_key and call.limit_key:
            keys["limit_key"] = limits.key_of(call)
        if self.task.fair_key is not None and call.options.is_fair:
            keys["fair_key"] = turns.key_of(call)
        return keys
