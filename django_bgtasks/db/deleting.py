"""This goes once its callers use `sql`."""

from django_bgtasks.db.sql import delete_by_id as by_id
from django_bgtasks.db.sql import delete_where_in as where_in

__all__ = ["by_id", "where_in"]
