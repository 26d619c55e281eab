"""Tasks that wait for a burst of calls to end."""

from django_bgtasks import background_task
from tests.ledger import record, wait_for


@background_task(debounce=300, unique="{key}")
def save_draft(key, text="", gate=None):
    record("start", key=key, text=text)
    if gate:
        wait_for(gate)
    return text


@background_task(debounce=300)
def recount(key):
    return key


@background_task(debounce=300, unique="{key}", concurrency=1, limit_key="{account}")
def publish(key, account):
    return account
