"""Tells Celery of its tasks that were lost, timed out, expired or were cancelled.

That stores their results, calls their error callbacks and ends their chords, as its worker would.
"""

import logging
from contextlib import suppress

from billiard.einfo import ExceptionInfo
from celery import exceptions, signals, states
from celery.app.task import Context
from kombu.exceptions import KombuError
from kombu.serialization import prepare_accept_content

from django_bgtasks import registry
from django_bgtasks.celery import apps, attempts, chords, requests, revocations, tasks
from django_bgtasks.celery.messages import Envelope
from django_bgtasks.context import current_task
from django_bgtasks.exceptions import Undecodable
from django_bgtasks.models import Task
from django_bgtasks.status import RETRYABLE, Status
from django_bgtasks.store.calls import StoredOptions
from django_bgtasks.store.celery import aborts, records
from django_bgtasks.task.decorator import background_task
from django_bgtasks.worker.database import OUTAGES

logger = logging.getLogger(__name__)


@background_task(name=aborts.REPORTER, retries=10, backoff=5, timeout=None, retry_on=Exception)
def report_aborted(task_ids: list[int]) -> None:
    """Run the error callbacks of Celery tasks that were lost, timed out or were cancelled."""
    outage = None
    for row in Task.rows.filter(pk__in=task_ids, status__in=RETRYABLE).order_by("id"):
        # One task's trouble must neither repeat nor hold up the reports of the others.
        try:
            current_task().step(str(row.pk), _report_or_log, row)
        except Exception as error:
            outage = error
    if outage is not None:
        raise outage


def _report_or_log(row: Task) -> None:
    """Raise only in an outage, after which a chord would wait for ever without another try."""
    try:
        _report(row)
    except Exception as error:
        if isinstance(error, OUTAGES) or apps.main().backend.exception_safe_to_retry(error):
            raise
        logger.exception("Celery could not be told that %s has ended.", row)


def as_exception(row: Task) -> Exception:
    """Return the exception by which Celery knows the way in which a task ended."""
    error: Exception
    if row.status == Status.CANCELLED:
        error = exceptions.TaskRevokedError(_why_revoked(row))
    elif row.error_type == aborts.TIMEOUT:
        error = exceptions.TimeLimitExceeded(_time_limit(row))
    elif row.error_type == aborts.UNKNOWN:
        error = exceptions.NotRegistered(row.name)
    elif row.error_type in aborts.LOST:
        error = exceptions.WorkerLostError(str(row.error))
    else:
        error = Exception(str(row.error))
    return error


def _why_revoked(row: Task) -> str:
    if row.error_type == aborts.EXPIRED:
        return "expired"
    was_stopped = row.error_type in ("TaskCancelled", *aborts.LOST)
    has_begun = was_stopped and row.error is not None and row.error.message != revocations.REVOKED
    return "terminated" if has_begun else "revoked"


def _time_limit(row: Task) -> float | None:
    definition = registry.by_name.get(row.name)
    stored = StoredOptions.decode(row.terms)
    timeout: float | None = (definition.options_for(stored) if definition else stored).timeout
    return timeout


def _report(row: Task) -> None:
    definition = registry.by_name.get(row.name)
    task = definition.celery_task if isinstance(definition, tasks.CeleryDefinition) else None
    app = apps.main() if task is None else task.app
    envelope = Envelope.of(StoredOptions.decode(row.terms))
    request = {"id": f"bgtasks-{row.pk}", "task": row.name, "args": (), "kwargs": {}}
    request |= {**envelope.as_request(), "hostname": attempts.HOSTNAME}
    with suppress(KombuError, Undecodable):
        request |= envelope.open(row.payload, prepare_accept_content(app.conf.accept_content))
    context, error = Context(request), as_exception(row)
    if task is None:
        if row.status == Status.CANCELLED:
            app.backend.mark_as_revoked(context.id, _why_revoked(row), request=context)
        else:
            app.backend.mark_as_failure(context.id, error, request=context)
    elif row.status == Status.CANCELLED:
        [reason] = error.args
        # From here on its row says so, and someone may retry that.
        records.unrevoke(context.id)
        stores = requests.build(task, request).store_errors
        task.backend.mark_as_revoked(context.id, reason, request=context, store_result=stores)
        how = {"terminated": reason == "terminated", "expired": reason == "expired", "signum": None}
        signals.task_revoked.send(sender=task, request=context, **how)
    elif row.error_type == aborts.TIMEOUT:
        again = requests.build(task, request, on_reject=lambda *args: args[-1] and row.retry())
        again.on_timeout(soft=False, timeout=_time_limit(row))
    else:
        if context.chord and isinstance(backend := task.backend, chords.Chords):
            # Celery takes a stored success to have been counted. Here no part counts twice.
            if (meta := backend.get_task_meta(context.id, cache=False))["status"] == states.SUCCESS:
                backend.on_chord_part_return(context, states.SUCCESS, meta["result"])
        try:
            raise error
        except Exception:
            requests.build(task, request).on_failure(ExceptionInfo())
