"""Forwards to `listing` until its importers are switched."""

from django_bgtasks.models import Task
from django_bgtasks.store.reports import listing

MOST = listing.MOST_SORTED
ORDERINGS = listing.ORDERINGS
SORTED_IN_MEMORY = listing.SORTED_IN_MEMORY


def page(
    filters: listing.Filters, ordering: str, after: tuple[int, ...], size: int
) -> tuple[list[Task], tuple[int, ...]]:
    listing.MOST_SORTED = MOST
    return listing.sorted_page(filters, ordering, after, size)
