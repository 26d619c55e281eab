"""Builds the template context of the task list."""

from contextlib import suppress
from urllib.parse import urlencode

from django.contrib.admin import AdminSite
from django.http import HttpRequest, QueryDict
from django.utils.translation import gettext as _

from django_bgtasks import registry
from django_bgtasks.admin.base import Context, admin_url
from django_bgtasks.admin.task_actions import available_actions
from django_bgtasks.models import Progress, Task
from django_bgtasks.presentation import filters
from django_bgtasks.status import Status
from django_bgtasks.store import stats
from django_bgtasks.store.reports import listing, overview

PAGE_SIZE = 50
_COUNT_CAP = 10_000
_MAX_SUGGESTED_NAMES = 3
# The others are folded away under "More filters".
_MAIN_FILTERS = {"status", "search", "name", "queue_name"}


def get_context(request: HttpRequest, site: AdminSite) -> Context:
    typed = {name: text for name in filters.FILTERS if (text := request.GET.get(name, "").strip())}
    oldest_first = request.GET.get("order") == "oldest"
    totals = stats.totals()
    names = sorted({name for name, _queue in totals} | {d.name for d in registry.definitions()})
    # Counts that ignored the other filters would mislead.
    counts = overview.status_counts(_COUNT_CAP) if typed.keys() <= {"status"} else {}
    context: Context = {
        "filters": typed,
        # What the page's links start from: the filters and the order, without the cursor.
        "query": QueryDict(urlencode(typed | {"order": "oldest"} if oldest_first else typed)),
        "oldest_first": oldest_first,
        "has_more_filters": not typed.keys() <= _MAIN_FILTERS,
        "task_names": names,
        "queue_names": sorted({queue for _name, queue in totals}),
        "status_counts": [(status, counts.get(status)) for status in Status],
    }
    try:
        chosen = filters.read(typed, _("The filter is not valid"))
        cursor = filters.row_id(text, "cursor") if (text := request.GET.get("cursor", "")) else None
    except ValueError as error:
        return context | {"filter_error": str(error)}
    page = listing.page(chosen, cursor=cursor, size=PAGE_SIZE, oldest_first=oldest_first)
    running_ids = [task.pk for task in page.tasks if task.status == Status.RUNNING]
    progress = Progress.objects.in_bulk(running_ids)
    if page.stopped_early and page.next_cursor:
        last_searched = Task.objects.filter(pk=page.next_cursor).values_list(
            "created_at", flat=True
        )
        context["searched_until"] = last_searched.first()
    return context | {
        "page": page,
        "rows": [(task, progress.get(task.pk)) for task in page.tasks],
        "cursor": cursor,
        "encoded_filters": urlencode(typed),
        "chosen_statuses": chosen.statuses,
        "actions": available_actions(request, set(chosen.statuses or Status.values)),
        "shortcuts": _shortcuts(site, chosen.search, names) if chosen.search else [],
    }


def _shortcuts(site: AdminSite, search: str, names: list[str]) -> list[tuple[str, str]]:
    """Return labels and links for an id, reference or task name that `search` may mean.

    An index finds these at once, while a search reads only so many rows for each page.
    """
    links = []
    with suppress(ValueError):
        task_id = filters.row_id(search, "id")
        if Task.objects.filter(pk=task_id).exists():
            links.append((_("Task %s") % task_id, admin_url(site, "task_change", task_id)))
    if listing.page(listing.Filters(ref=search), size=1).tasks:
        links.append((_("Reference %s") % search, "?" + urlencode({"ref": search})))
    similar = [name for name in names if search.casefold() in name.casefold()]
    links += [(name, "?" + urlencode({"name": name})) for name in similar[:_MAX_SUGGESTED_NAMES]]
    return links
