import sys
from importlib import import_module

import django
import pytest
from django.core.checks import run_checks
from django.core.exceptions import ImproperlyConfigured

pytestmark = pytest.mark.once


@pytest.fixture
def without_extras(monkeypatch):
    for name in ("opentelemetry", "prometheus_client"):
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("otel", "prometheus"):
        monkeypatch.delitem(sys.modules, f"django_bgtasks.{name}", raising=False)


@pytest.mark.parametrize("extra", ["otel", "prometheus"])
def test_a_missing_extra_is_named(without_extras, extra):
    with pytest.raises(ImproperlyConfigured, match=rf"django-bgtasks\[{extra}\]"):
        import_module(f"django_bgtasks.{extra}")


def test_the_checks_name_it_too(without_extras, settings):
    settings.BGTASKS = {"MIDDLEWARE": ["django_bgtasks.otel.TracingMiddleware"]}

    [error] = run_checks(tags=["bgtasks"])
    assert "django-bgtasks[otel]" in error.hint


@pytest.mark.skipif(django.VERSION >= (6,), reason="This Django has django.tasks")
def test_the_backend_names_the_backport_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "django_tasks", None)
    for name in ("backend", "backend.contract", "backend.declarations", "backend.framework"):
        monkeypatch.delitem(sys.modules, f"django_bgtasks.{name}", raising=False)

    with pytest.raises(ImproperlyConfigured, match=r"needs django-tasks 0\.12"):
        import_module("django_bgtasks.backend")
