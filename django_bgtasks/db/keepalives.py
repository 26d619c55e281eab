"""This goes once its callers use `dialect`."""

from django.db.backends.base.base import BaseDatabaseWrapper

from django_bgtasks.db import dialect_of
from django_bgtasks.db.dialect import network_timeout as usual_patience

__all__ = ["demand", "usual_patience"]


def demand(db: BaseDatabaseWrapper) -> None:
    dialect_of(db).set_keepalives(db)
