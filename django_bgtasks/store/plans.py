"""This goes once `prune` uses `inserts`."""

from django_bgtasks.store.inserts import SHORTEST_KEEP

__all__ = ["SHORTEST_KEEP"]
