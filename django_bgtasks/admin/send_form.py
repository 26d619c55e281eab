"""Defines the form behind "Send a value"."""

import inspect

from django import forms
from django.utils.translation import gettext_lazy as _

from django_bgtasks import codec
from django_bgtasks.presentation.arguments import Parameter
from django_bgtasks.store.checkpoints import value_name

_ANY_VALUE = Parameter({}, inspect.Parameter("value", inspect.Parameter.POSITIONAL_ONLY))


class SendForm(forms.Form):
    """Takes the name and the value that a task's `wait_for()` will get."""

    name = forms.CharField(label=_("Name"), help_text=_("As in the task's wait_for()"))
    value = forms.CharField(
        label=_("Value"),
        help_text=_("JSON or text. Empty sends None."),
        required=False,
        widget=forms.Textarea({"rows": 4, "spellcheck": "false", "autocomplete": "off"}),
    )

    def clean_name(self) -> str:
        try:
            return value_name(self.cleaned_data["name"], "The name")
        except ValueError as error:
            raise forms.ValidationError(str(error)) from None

    def clean_value(self) -> object:
        text = self.cleaned_data["value"].replace("\r\n", "\n")
        try:
            value = _ANY_VALUE.from_word(text) if text else None
            codec.encode(value)
        except (TypeError, ValueError) as error:
            raise forms.ValidationError(str(error)) from None
        return value
