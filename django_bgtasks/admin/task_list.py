"""Builds the template context of the task list."""

from urllib.parse import urlencode

from django.http import HttpRequest, QueryDict
from django.utils.translation import gettext as _

from django_bgtasks.admin.base import Context
from django_bgtasks.admin.task_actions import available_actions
from django_bgtasks.models import Progress, Task
from django_bgtasks.presentation import filters
from django_bgtasks.status import Status
from django_bgtasks.store import stats
from django_bgtasks.store.reports import listing, overview
from django_bgtasks.store.reports.search import Search

PAGE_SIZE = 50
_COUNT_CAP = 10_000
_MAX_SUGGESTED_NAMES = 3
# The others are folded away under "More filters".
_MAIN_FILTERS = {"status", "search", "name", "queue_name"}


def get_context(request: HttpRequest) -> Context:
    typed = {name: text for name in filters.FILTERS if (text := request.GET.get(name, "").strip())}
    oldest_first = request.GET.get("order") == "oldest"
    names = sorted(filters.task_names())
    # Counts that ignored the other filters would mislead.
    counts = overview.status_counts(_COUNT_CAP) if typed.keys() <= {"status"} else {}
    context: Context = {
        "filters": typed,
        # What the page's links start from: the filters and the order, without the cursor.
        "query": QueryDict(urlencode(typed | {"order": "oldest"} if oldest_first else typed)),
        "oldest_first": oldest_first,
        "has_more_filters": not typed.keys() <= _MAIN_FILTERS,
        "task_names": names,
        "queue_names": sorted({queue for _name, queue in stats.totals()}),
        "status_counts": [(status, counts.get(status)) for status in Status],
    }
    try:
        chosen = filters.read(typed, _("The filter is not valid"))
        cursor, until = (_read_id(request, name) for name in ("cursor", "until"))
    except ValueError as error:
        return context | {"filter_error": str(error)}
    if until is None:
        page = listing.page(chosen, cursor=cursor, size=PAGE_SIZE, oldest_first=oldest_first)
        context |= {"previous": cursor, "next": page.next_cursor}
    else:
        page = listing.page_until(chosen, until, size=PAGE_SIZE, oldest_first=oldest_first)
        context |= {"previous": page.next_cursor, "next": until, "went_back": True}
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
        "encoded_filters": urlencode(typed),
        "chosen_statuses": chosen.statuses,
        "actions": available_actions(request, set(chosen.statuses or Status.values), page.tasks),
        "shortcuts": _shortcuts(chosen.text_search, names) if chosen.search else [],
    }


def _read_id(request: HttpRequest, name: str) -> int | None:
    return filters.row_id(text, name) if (text := request.GET.get(name, "")) else None


def _shortcuts(search: Search, names: list[str]) -> list[tuple[str, str]]:
    """Return labels and links for a time, reference or task name that `search` may mean.

    An index finds these at once, while a search reads only so many rows for each page.
    """
    links, text = [], search.text
    if search.span:
        start, end = search.span
        query = urlencode({"created_after": start.isoformat(), "created_before": end.isoformat()})
        links.append((_("Created %s") % text, f"?{query}"))
    if listing.page(listing.Filters(ref=text), size=1).tasks:
        links.append((_("Reference %s") % text, "?" + urlencode({"ref": text})))
    similar = [name for name in names if text.casefold() in name.casefold()]
    links += [(name, "?" + urlencode({"name": name})) for name in similar[:_MAX_SUGGESTED_NAMES]]
    return links
