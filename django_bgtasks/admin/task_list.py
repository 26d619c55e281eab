"""The task list: its filters, its page, and the quicker ways to what was searched for."""

from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

from django.http import QueryDict
from django.utils.translation import gettext as _

from django_bgtasks import registry
from django_bgtasks.admin import actions
from django_bgtasks.admin.access import Access
from django_bgtasks.models import Progress, Task
from django_bgtasks.presentation import filters
from django_bgtasks.status import Status
from django_bgtasks.store.reports import listing, overview, trends
from django_bgtasks.store.reports.listing import Filters

PAGE_SIZE = 50
_COUNT_CAP = 10_000
_SHORTCUTS = 3
# The filters that have no box of their own in the first row.
_FURTHER = ("error_type", "ref", "priority", "schedule_id", "worker_id")
_DATES = ("created_after", "created_before")


def context(access: Access, query: QueryDict) -> dict[str, Any]:
    given = {name: text for name in filters.FILTERS if (text := str(query.get(name, "")).strip())}
    known = trends.totals()
    names = sorted({name for name, _queue in known} | {d.name for d in registry.definitions()})
    page: dict[str, Any] = {
        "given": given,
        "has_further": any(name in given for name in _FURTHER + _DATES),
        "names": names,
        "queue_names": sorted({queue for _name, queue in known}),
        "oldest_first": query.get("order") == "oldest",
    }
    try:
        wanted = filters.read(given, _("The filter cannot be used"))
        cursor = filters.row_id(str(query["cursor"]), "cursor") if query.get("cursor") else None
    except ValueError as error:
        return page | {"problem": str(error), "statuses": _status_links(given, ())}
    found = listing.page(wanted, cursor=cursor, size=PAGE_SIZE, oldest_first=page["oldest_first"])
    running = [task.pk for task in found.tasks if task.status == Status.RUNNING]
    progress = Progress.objects.in_bulk(running)
    return page | {
        "page": found,
        "rows": [(task, actions.token(task), progress.get(task.pk)) for task in found.tasks],
        "cursor": cursor,
        "reached": _reached(found),
        "filters": urlencode(given),
        "statuses": _status_links(given, wanted.statuses),
        "actions": actions.offered(access, set(wanted.statuses or Status.values)),
        "shortcuts": _shortcuts(access, wanted, names) if wanted.search else [],
    }


def _reached(page: listing.Page) -> Task | None:
    """Return the task at which the search stopped, if that was before the page was full."""
    if not (page.stopped_early and page.next_cursor):
        return None
    return Task.rows.only("created_at").filter(pk=page.next_cursor).first()


def _status_links(given: dict[str, str], chosen: tuple[str, ...]) -> list[dict[str, Any]]:
    # Counts that ignored the other filters would mislead.
    counts = overview.status_counts(_COUNT_CAP) if set(given) <= {"status"} else {}
    return [
        {"status": status, "count": counts.get(status), "is_chosen": status in chosen}
        for status in Status
    ]


def _shortcuts(access: Access, wanted: Filters, names: list[str]) -> list[tuple[str, str]]:
    """Offer what an index can find at once, where a search looks at a window at a time."""
    text, links = wanted.search, []
    with suppress(ValueError):
        task_id = filters.row_id(text, "id")
        if Task.objects.filter(pk=task_id).exists():
            links.append((_("Task %s") % task_id, access.url("task_change", task_id)))
    if listing.page(Filters(ref=text), size=1).tasks:
        links.append((_("Reference %s") % text, "?" + urlencode({"ref": text})))
    similar = [name for name in names if text.casefold() in name.casefold()][:_SHORTCUTS]
    return links + [(name, "?" + urlencode({"name": name})) for name in similar]
