"""A back end of a vendor that the queue has never heard of."""

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.sqlite3 import base


class DatabaseWrapper(base.DatabaseWrapper):
    vendor = "unheard_of"
    # Django calls this only after an error, so a back end can get by without it.
    is_usable = BaseDatabaseWrapper.is_usable
