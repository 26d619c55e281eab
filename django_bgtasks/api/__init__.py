"""Serves the REST API with Django REST framework. A project includes `django_bgtasks.api.urls`."""

from importlib.util import find_spec

from django.core.exceptions import ImproperlyConfigured

for _module in ("rest_framework", "drf_spectacular", "drf_spectacular_sidecar"):
    if find_spec(_module) is None:
        raise ImproperlyConfigured(
            f"The REST API needs the `api` extra, as {_module} is not installed. "
            "Run: pip install 'django-bgtasks[api]'"
        )
