"""Tasks for the tests of what the admin says, and of what it takes from an operator."""

from django_bgtasks import Retry, background_task, current_task


@background_task(retries=0)
def call_bank(account, api_token):
    raise PermissionError(f"The bank refused account {account} with {api_token!r}")


@background_task(retries=1, backoff=0)
def keep_trying():
    raise Retry from ConnectionError("The bank is down.")


@background_task(retries=0)
def notify_reader(subject: str, body, copy: str | None = None):
    raise ValueError("No such reader.")


@background_task
def fulfil():
    task = current_task()
    payment = task.wait_for("paid", timeout=3 * 86_400)
    task.sleep("cooling off", 3600)
    return payment


@background_task(fair_key="{customer}")
def import_rows(customer, api_key=""):
    pass


@background_task(debounce=600, debounce_max=3600)
def reindex():
    pass


@background_task(concurrency=1, rate=["10/s", "1000/h"], limit_name="dashboard-bank")
def pay_back():
    pass
