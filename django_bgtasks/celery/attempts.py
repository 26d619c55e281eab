"""Runs one attempt at a Celery task through Celery's tracer, and tells the queue how it ended."""

import socket
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Any, NoReturn
from uuid import uuid4

import celery
from celery import exceptions, signals, states
from celery.app import trace
from celery.app.task import Context
from django.db import Error, InterfaceError, OperationalError
from kombu.exceptions import KombuError
from kombu.serialization import prepare_accept_content
from msgspec.structs import replace

from django_bgtasks.celery import apps, control, messages, requests, revocations, soft_limits
from django_bgtasks.celery.messages import Envelope, Request
from django_bgtasks.celery.sending import Message
from django_bgtasks.db.alias import queue_connection
from django_bgtasks.db.transactions import transactional
from django_bgtasks.db.travel import real_monotonic
from django_bgtasks.exceptions import Fail, Retry, Snooze
from django_bgtasks.models import Task
from django_bgtasks.store import checkpoints
from django_bgtasks.store.attempt import Attempt, Problem, current_attempt
from django_bgtasks.store.calls import Call
from django_bgtasks.store.celery import rows
from django_bgtasks.task.definition import Definition

# The result in the row of a task that raised `Ignore`, as one that is replaced does.
IGNORED = "celery.exceptions.Ignore"
HOSTNAME = control.node_name(socket.gethostname())
_UNSET = object()
_NO_LIMIT = nullcontext()
_TRUSTED_FOR, _OUTAGE_TIMEOUT = 0.5, 30.0
# An error that looks like an outage may come every time, so a task runs again only this often.
_OUTAGES = 3


class TracerFailed(Fail):
    """Celery could not store a task's outcome or send its callbacks, as in an outage."""


class Run:
    """Holds what the transport and the result back end note while one attempt runs."""

    # As an `Announcer`, it keeps the worker from reporting a failure that Celery has reported.
    may_query = logs_failure = True

    def __init__(self, request: Request, *, has_own_row: bool) -> None:
        self.request = request
        self.celery_id: str = request["id"]
        # Whether its result may be left to its row. It is not once it has stored another state.
        self.has_own_row = has_own_row
        self.has_returned = self.is_retrying = self.is_logged = False
        self.connected_at = real_monotonic()
        self.result: object = _UNSET
        # The messages that carry the task on. They are sent once its body has ended.
        self.successors: list[Message] = []

    def succeeded(self, value: object) -> None:
        pass

    def failed(self, error: BaseException, problem: Problem) -> None:
        pass

    def is_carried_on_by(self, message: Message) -> bool:
        """Return whether the message is a retry, or replaces the task from inside a transaction."""
        nesting = message.envelope.headers.get("replaced_task_nesting", 0)
        if nesting > self.request["replaced_task_nesting"]:
            return bool(queue_connection().in_atomic_block)
        return self.is_retried_by(message)

    def is_retried_by(self, message: Message) -> bool:
        retries = message.envelope.headers.get("retries", 0)
        return bool(message.ref == self.celery_id and retries > self.request["retries"])


def current() -> Run | None:
    attempt = current_attempt.get()
    return attempt.announcer if attempt and isinstance(attempt.announcer, Run) else None


def send(message: Message) -> None:
    """Enqueue a message, unless `Retry` or `Ignore` is about to roll back the open transaction."""
    if (run := current()) is not None and run.is_carried_on_by(message):
        run.successors.append(message)
    else:
        check_connection()
        message.enqueue()


@transactional
def _send_while_claimed(attempt: Attempt, successors: list[Message]) -> None:
    """Send what carries a task on, unless another worker has taken the task and so will."""
    checkpoints.hold(attempt)
    for message in successors:
        message.enqueue()


def check_connection() -> None:
    """Replace a connection that was lost while a task ran, waiting a while for the database.

    To try a write again instead could send a task twice, as only the reply may have been lost.
    """
    run = current()
    if run is None or (now := real_monotonic()) < run.connected_at + _TRUSTED_FOR:
        return
    db = queue_connection()
    while not db.in_atomic_block and real_monotonic() < now + _OUTAGE_TIMEOUT:
        with suppress(Error):
            db.ensure_connection()
            if db.is_usable():
                break
            db.close()
        time.sleep(0.1)
    run.connected_at = real_monotonic()


class Caller:
    """Calls one Celery task for the attempts of a worker."""

    def __init__(self, task: celery.Task, definition: Definition) -> None:
        self._task, self._definition = task, definition
        self._accept = prepare_accept_content(task.app.conf.accept_content)
        self._soft_limit = task.soft_time_limit or task.app.conf.task_soft_time_limit

    @cached_property
    def _trace(self) -> Callable[..., Any]:
        """The tracer. It is built late, as Sentry may patch Celery when the process starts."""
        task, app = self._task, self._task.app
        trace.setup_worker_optimizations(apps.main(), HOSTNAME)
        return trace.build_tracer(task.name, task, app.loader, HOSTNAME, app=app)  # type: ignore[no-any-return]

    def call(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if (attempt := current_attempt.get()) is None:
            raise RuntimeError(f"Only a worker runs this. Call {self._task.name} itself instead.")
        envelope = Envelope.of(attempt.stored)
        if envelope.is_blind:
            self._apply_own_options(attempt, envelope)
        request = self._open(attempt, envelope)
        run = attempt.announcer = Run(request, has_own_row=bool(envelope.headers))
        revocations.check(attempt, run.celery_id)
        if signals.task_received.receivers:
            signals.task_received.send(sender=None, request=requests.build(self._task, request))
        try:
            result, info = self._run_tracer(attempt, run)
        except Retry:
            raise
        except Exception as error:
            is_outage = isinstance(error, OperationalError | InterfaceError)
            if is_outage and self._task.acks_late and attempt.number - attempt.failures <= _OUTAGES:
                # A broker too would deliver it again, having lost the worker's connection.
                raise Snooze(1) from error
            raise TracerFailed(f"{type(error).__name__}: {error}") from error
        if info is not None:
            return self._end_early(run, info, result)
        if run.result is not _UNSET:
            return run.result
        is_ignored = request["ignore_result"] or self._task.ignore_result
        return None if result is None or is_ignored else messages.shown(result)

    def _run_tracer(self, attempt: Attempt, run: Run) -> tuple[object, trace.TraceInfo | None]:
        """Run the task, and then send the messages that carry it on."""
        request = run.request
        soft_limit = request["timelimit"][1] or self._soft_limit
        with soft_limits.limit(soft_limit) if soft_limit else _NO_LIMIT:
            traced = self._trace(run.celery_id, request["args"], request["kwargs"], request)
        if run.successors:
            check_connection()
            error = traced.info and traced.info.retval
            if isinstance(error, exceptions.Retry):
                self._retry(attempt, run, error.exc)
            if isinstance(error, Error) and run.is_retried_by(run.successors[-1]):
                # The task asked for a retry, and then Celery could not store that state.
                self._retry(attempt, run, error)
            _send_while_claimed(attempt, run.successors)
        return traced.retval, traced.info

    def _open(self, attempt: Attempt, envelope: Envelope) -> Request:
        try:
            request = envelope.open(attempt.payload, self._accept)
        except KombuError as error:
            # Celery's tracer will never see it, so its result is stored here.
            context = Context(envelope.as_request())
            self._task.backend.mark_as_failure(context.id, error, request=context)
            raise
        if not envelope.headers:
            request["id"] = request["root_id"] = request["correlation_id"] = str(uuid4())
            request["task"] = attempt.name
            request["delivery_info"]["routing_key"] = attempt.claim.queue_name
        request["hostname"], request["is_eager"] = HOSTNAME, False
        request["delivery_info"]["redelivered"] = attempt.number > attempt.failures + 1
        return request

    def _apply_own_options(self, attempt: Attempt, envelope: Envelope) -> None:
        """Give the row the `acks_late` and the `rate_limit` that its sender could not know of."""
        definition, task = self._definition, self._task
        if not (task.acks_late or definition.is_rated):
            return
        row = Task.rows.get(pk=attempt.id)
        envelope.is_blind = False
        stored = replace(
            attempt.stored, fail_on_crash=not task.acks_late, message=envelope.encode()
        )
        options = definition.enqueue_options(
            {"queue_name": row.queue_name, "priority": row.priority, "expires": row.expires_at}
        )
        rows.rewrite(attempt, Call(replace(options, stored=stored, ref=row.ref), attempt.payload))
        if definition.is_rated:
            raise Snooze(0)

    def _retry(self, attempt: Attempt, run: Run, cause: BaseException | None) -> NoReturn:
        """Make the task's own row its retry, so that it keeps its history."""
        *others, retry = run.successors
        if others:
            _send_while_claimed(attempt, others)
        rows.rewrite(attempt, retry.as_call())
        run.is_retrying = True
        delay = retry.run_after.timestamp() - time.time() if retry.run_after else 0
        raise Retry(max(delay, 0)) from cause

    def _end_early(self, run: Run, info: trace.TraceInfo, details: object) -> object:
        """Return or raise what the queue should make of a task that raised."""
        error = info.retval
        if info.state in (states.IGNORED, states.RETRY):
            return IGNORED
        if info.state == states.REJECTED:
            # Without `acks_late` the message is acknowledged by now, and cannot go back.
            if error.requeue and self._task.acks_late:
                raise Snooze(0)
            requests.build(self._task, run.request).on_failure(details, return_ok=True)
        if isinstance(error, Snooze):
            raise Fail("A Celery task cannot snooze. Call self.retry() instead.") from error
        run.is_logged = True
        raise error
