"""Forwards to `validation` until its importers are switched."""

from django_bgtasks.store.schedules.validation import prepare_call as prepare

__all__ = ["prepare"]
