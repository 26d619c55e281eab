import pytest

from tests.backend.framework import signals


@pytest.fixture(autouse=True)
def forget_receivers(monkeypatch):
    """A test's receiver would otherwise stay connected until the next garbage collection."""
    for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
        monkeypatch.setattr(signal, "receivers", list(signal.receivers))
