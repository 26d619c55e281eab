"""Forwards to `stats` until its importers are switched."""

from django_bgtasks.store.stats import SPANS, Span, by_name, series, totals

__all__ = ["SPANS", "Span", "by_name", "series", "totals"]
