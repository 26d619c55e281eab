"""The state machine only stores these. It plays the worker's part itself."""

from django_bgtasks import background_task


@background_task
def alert(task):
    pass


@background_task
def plain(key):
    pass


@background_task(on_end=alert)
def hooked(key):
    pass


@background_task(concurrency=2, limit_key="{key}", limit_name="machine")
def limited(key):
    pass


@background_task(concurrency=2, limit_key="{key}", limit_name="machine")
def sharing(key):
    pass


@background_task(on_crash="fail", on_failure=alert)
def fragile(key):
    pass
