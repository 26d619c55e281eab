"""The worker imports each app's `tasks` module, and this one imports the rest."""

from . import cleanup, export, inbox, mail, prices, readers, reports, reservations, stock, summary

__all__ = [
    "cleanup",
    "export",
    "inbox",
    "mail",
    "prices",
    "readers",
    "reports",
    "reservations",
    "stock",
    "summary",
]
