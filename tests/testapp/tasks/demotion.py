"""A task that first uses the database when the test lets it."""

from django_bgtasks import background_task
from tests.ledger import record, wait_for
from tests.testapp.models import Note


@background_task(retries=20, backoff=lambda failures: 0.5)
def write_when_let():
    record("start")
    wait_for("go")
    Note.objects.create(text="written")
