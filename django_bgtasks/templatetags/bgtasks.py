"""Defines the `{% task_progress %}` tag."""

from datetime import timedelta

from django import template

from django_bgtasks import progress
from django_bgtasks.models import Task

register = template.Library()


@register.inclusion_tag("django_bgtasks/progress.html", takes_context=True)
def task_progress(
    context: template.Context,
    task: Task,
    *,
    label: str = "",
    reload: bool = False,
    expires: float | timedelta = progress.DEFAULT_EXPIRY,
) -> dict[str, object]:
    """Render a live progress bar for `task`."""
    # The task is not refreshed, so that `reload` still fires if it has ended since the view ran.
    return {
        "url": progress.progress_url(task, expires),
        "reading": progress.progress_data(task),
        "label": label,
        "reload": reload,
        "csp_nonce": context.get("csp_nonce"),
    }
