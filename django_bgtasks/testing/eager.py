"""Makes `enqueue` run its tasks itself when `BGTASKS["EAGER"]` is set."""

from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from django_bgtasks.conf import settings
from django_bgtasks.store import eager
from django_bgtasks.testing.running import MAX_ATTEMPTS


def install() -> None:
    eager.run = _run
    checks.register(_check_not_eager, "bgtasks", deploy=True)


def _run(ids: list[int]) -> None:
    # Imported here, so that a site that is not eager never loads the worker.
    from django_bgtasks.testing.inline_worker import drain_from

    drain_from(ids, MAX_ATTEMPTS)


def _check_not_eager(**kwargs: object) -> list[checks.CheckMessage]:
    try:
        if not settings.EAGER:
            return []
    except ImproperlyConfigured:
        return []  # Another check reports it.
    message = "BGTASKS['EAGER'] is on, so tasks run inside enqueue(), with no delay or timeout."
    hint = "Set it only for tests and development, and run `manage.py run_bgtasks` in production."
    return [checks.Warning(message, hint=hint, id="bgtasks.W002")]
