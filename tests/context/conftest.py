import pytest


@pytest.fixture
def script(transactional_db):
    """`script(function)` enqueues it as a task's body. Each `.attempt()` then runs it once."""
    from tests.context.scripts import Script

    return Script
