import pytest

from django_bgtasks import registry

SETTINGS = {
    "CELERY_BROKER_URL": "bgtasks://",
    "CELERY_RESULT_BACKEND": "bgtasks://",
    "CELERY_WORKER_CONCURRENCY": 1,
}


@pytest.fixture(autouse=True)
def on_this_broker(ledger, forget_what_a_test_declares):
    # Not before the settings are known.
    from tests.celery.project import app

    app.conf.update(broker_url="bgtasks://", result_backend="bgtasks://")
    app.set_current()
    registry.discover()
    yield
    registry.schedules.clear()
    app.conf.broker_url = "memory://"


@pytest.fixture
def start_worker(commands):
    """Starts `run_bgtasks` on the Celery project. Keywords in capitals are further settings."""

    def start(*flags, bgtasks=(), **settings):
        bgtasks = {"IMPORTS": ["tests.celery.project"], **dict(bgtasks)}
        return commands.start("run_bgtasks", *flags, bgtasks=bgtasks, settings=SETTINGS | settings)

    return start
