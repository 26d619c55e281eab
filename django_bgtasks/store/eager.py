"""Holds the function that runs tasks at once under `BGTASKS["EAGER"]`."""

from django.core.exceptions import AppRegistryNotReady


def run(ids: list[int]) -> None:
    """Run these tasks. That takes the worker's code, a layer above, so `testing` replaces this."""
    raise AppRegistryNotReady("With EAGER, a task can be enqueued only once the apps are ready.")
