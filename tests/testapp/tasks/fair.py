"""Tasks that take turns, and tasks that share a limit."""

import time

from django_bgtasks import background_task, current_task
from tests.ledger import record, wait_for


@background_task(fair_key="{customer}", backoff=0)
def serve(customer, label=None, gate=None):
    record("start", customer=customer, label=label)
    if label == "flaky" and current_task().attempt == 1:
        raise ConnectionError
    if gate:
        wait_for(gate)


@background_task(fair_key="{customer}")
async def serve_async(customer, label=None):
    record("start", customer=customer, label=label)


@background_task(fair_key="{customer}", concurrency=1)
def serve_alone(customer, label=None):
    record("start", customer=customer, label=label)


@background_task(fair_key="{customer}", concurrency=1, limit_key="{customer}")
def serve_each_alone(customer, label=None):
    record("start", customer=customer, label=label)


@background_task(fair_key="{customer}", rate="4/h")
def serve_rarely(customer, label=None):
    record("start", customer=customer, label=label)


def call_provider(account):
    record("start", account=account)
    time.sleep(0.02)
    record("end", account=account)


@background_task(limit_name="provider", concurrency=2, limit_key="{account}")
def charge(account):
    call_provider(account)


@background_task(limit_name=" Provider ", concurrency=2, limit_key="{payer}")
def refund(payer):
    call_provider(payer)


@background_task(limit_name="geocoder", rate=["2/m", "3/h"])
def geocode():
    pass


@background_task(limit_name="geocoder", rate=["3 per hour", "2/60s"])
def reverse_geocode():
    pass
