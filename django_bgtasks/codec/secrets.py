"""Says which argument names look secret, by the rule of Django's error reports."""

from django.views.debug import get_default_exception_reporter_filter

MASK = "*" * 20


def looks_secret(name: object) -> bool:
    text = name.decode("latin-1") if isinstance(name, bytes) else name
    pattern = get_default_exception_reporter_filter().hidden_settings
    return isinstance(text, str) and pattern.search(text) is not None
