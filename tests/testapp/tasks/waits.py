"""Tasks that sleep, or wait for a value."""

from django_bgtasks import background_task, current_task
from tests.ledger import record


def paid(timeout, **options):
    try:
        return current_task().wait_for("paid", timeout, **options)
    except TimeoutError:
        return "timed out"


@background_task
def fulfil(timeout=None):
    current_task().step("reserve", record, "reserved")
    first = paid(timeout)
    current_task().sleep("cooling off", 0.01)
    return [first, paid(None, key="late")] if first == "timed out" else [first]


@background_task
async def collect_async(count):
    return [await current_task().await_for("number", key=number) for number in range(count)]


@background_task(concurrency=2)
def collect(count):
    return [current_task().wait_for("number", key=number) for number in range(count)]
