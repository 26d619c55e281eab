"""This goes once its callers use `transactions`."""

from django_bgtasks.db.transactions import skip_blocked

__all__ = ["skip_blocked"]
