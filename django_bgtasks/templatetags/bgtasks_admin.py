"""What the admin's own templates need. None of it is public."""

from datetime import datetime
from typing import Any
from urllib.parse import urlencode

import django
from django import template
from django.utils import dateformat, timezone
from django.utils.html import format_html, format_html_join

from django_bgtasks.db import clock
from django_bgtasks.presentation import formatting
from django_bgtasks.store.reports.overview import Count, FailureGroup

register = template.Library()
register.filter("duration", formatting.duration)


@register.inclusion_tag("admin/django_bgtasks/overview.html", takes_context=True)
def overview(context: template.RequestContext) -> dict[str, Any]:
    """The app's index is the site's own view, so its figures can only be fetched from here."""
    # Django imports every tag library, also in projects that have no admin.
    from django_bgtasks.admin import dashboard
    from django_bgtasks.admin.access import Access

    request: Any = context.request
    access = Access(request, request.resolver_match.func.admin_site)
    return dashboard.context(access, request.GET.get("span", ""))


@register.simple_tag
def breadcrumbs_are_a_list() -> bool:
    return django.VERSION >= (6, 1)


@register.simple_tag(takes_context=True)
def moment(context: template.Context, value: datetime) -> str:
    """Say "3 min ago", with the exact time on hover."""
    instant = clock.aware(value)
    return format_html(
        '<time datetime="{}" title="{}">{}</time>',
        instant.isoformat(),
        exact(value),
        formatting.relative((instant - context["now"]).total_seconds()),
    )


@register.filter
def exact(value: datetime) -> str:
    return dateformat.format(timezone.localtime(clock.aware(value)), "Y-m-d H:i:s T")


@register.filter
def ago(seconds: float) -> str:
    return formatting.relative(-seconds)


@register.filter
def until(start: datetime, end: datetime) -> str:
    return formatting.duration((clock.aware(end) - clock.aware(start)).total_seconds())


@register.filter
def number(value: Count | float) -> str:
    return formatting.number(*value) if isinstance(value, Count) else formatting.number(value)


@register.filter
def task_name(name: str) -> str:
    """Play down the module, so that the function stands out."""
    *packages, function = name.split(".")
    module = format_html_join("", "{}.<wbr>", zip(packages))
    return format_html('<span class="bgt-module">{}</span>{}', module, function)


@register.filter
def last_part(name: str) -> str:
    return name.rpartition(".")[2]


@register.filter
def group_filters(group: FailureGroup) -> str:
    return urlencode({"status": "failed", "name": group.name, "error_type": group.error_type or ""})


@register.simple_tag(takes_context=True)
def list_query(context: template.Context, **changes: object) -> str:
    """The query string of the task list as it is, but from its start and with `changes`."""
    order = {"order": "oldest" if context["oldest_first"] else None}
    query = context["given"] | order | changes
    return "?" + urlencode({name: value for name, value in query.items() if value})
