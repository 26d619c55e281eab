"""Defines the private tags and filters of the admin's templates."""

from datetime import datetime
from urllib.parse import urlencode

import django
from django import template
from django.http import HttpRequest
from django.urls import ResolverMatch
from django.utils import timezone
from django.utils.html import format_html, format_html_join

from django_bgtasks.db import clock
from django_bgtasks.presentation import formatting, health
from django_bgtasks.store.reports.overview import Count, FailureGroup

register = template.Library()
register.filter("duration", formatting.duration)
register.filter("from_now", formatting.relative)
register.filter("worker_status", health.worker_status)


@register.inclusion_tag("admin/django_bgtasks/overview.html", takes_context=True)
def overview(context: template.RequestContext) -> dict[str, object]:
    """Render the overview. It is a tag because its view, the app's index, belongs to the site."""
    # Django imports every tag library, also in projects that have no admin.
    from django_bgtasks.admin import dashboard

    request = context.request
    assert isinstance(request.resolver_match, ResolverMatch)
    site = vars(request.resolver_match.func)["admin_site"]
    return dashboard.get_context(request, site) | {"request": request, "perms": context["perms"]}


@register.simple_tag
def breadcrumbs_are_a_list() -> bool:
    return django.VERSION >= (6, 1)


@register.simple_tag(takes_context=True)
def relative_time(context: template.Context, value: datetime) -> str:
    """Render a time as "3 min ago", with the exact time on hover."""
    instant = clock.aware(value)
    return format_html(
        '<time datetime="{}" title="{}">{}</time>',
        instant.isoformat(),
        timestamp(value),
        formatting.relative((instant - context["now"]).total_seconds()),
    )


@register.filter
def timestamp(value: datetime) -> str:
    # Django's own format leaves out the zone in the hour that occurs twice.
    return f"{timezone.localtime(clock.aware(value)):%Y-%m-%d %H:%M:%S %Z}"


@register.filter
def ago(seconds: float) -> str:
    return formatting.relative(-seconds)


@register.filter
def duration_until(start: datetime, end: datetime) -> str:
    return formatting.duration((clock.aware(end) - clock.aware(start)).total_seconds())


@register.filter
def number(value: Count | float) -> str:
    return formatting.number(*value) if isinstance(value, Count) else formatting.number(value)


@register.filter
def task_name(name: str) -> str:
    """Render a dotted name with its module greyed out."""
    *packages, function = name.split(".")
    module = format_html_join("", "{}.<wbr>", zip(packages))
    return format_html('<span class="bgt-module">{}</span>{}', module, function)


@register.filter
def function_name(name: str) -> str:
    return name.rpartition(".")[2]


@register.filter
def return_here(request: HttpRequest) -> str:
    """Return the query string with which a form's action leads back to this page."""
    return "?" + urlencode({"next": request.get_full_path()})


@register.filter
def group_filters(group: FailureGroup) -> str:
    """Return the query string with which the task list shows a group of failures."""
    return urlencode({"status": "failed", "name": group.name, "error_type": group.error_type or ""})
