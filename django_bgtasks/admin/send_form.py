"""Defines the form behind "Send a value"."""

from django import forms
from django.utils.translation import gettext_lazy as _

from django_bgtasks import validators
from django_bgtasks.presentation import arguments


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
            return validators.value_name(self.cleaned_data["name"], "The name")
        except ValueError as error:
            raise forms.ValidationError(str(error)) from None

    def clean_value(self) -> object:
        text = self.cleaned_data["value"].replace("\r\n", "\n")
        try:
            return arguments.value_of(text or None)
        except (TypeError, ValueError) as error:
            raise forms.ValidationError(str(error)) from None
