"""Reports tasks to Sentry, through version 2 or 3 of its SDK."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import sentry_sdk
from sentry_sdk.scope import global_event_processors, use_isolation_scope, use_scope

from django_bgtasks import middleware, signals
from django_bgtasks.codec.secrets import MASK, looks_secret
from django_bgtasks.exceptions import Undecodable
from django_bgtasks.store.attempt import Attempt, Problem, Verdict, current_attempt

# The two versions disagree about their types.
_sdk: Any = sentry_sdk
_OP = "queue.process"
_ORIGIN = "auto.queue.django_bgtasks"
_MECHANISM = {"type": "django_bgtasks", "handled": False}


class Sentry:
    """Makes each attempt a transaction, and each final failure one event. A process has one."""

    # What it captures is stored beside the middleware's values, under this.
    KEY = "sentry"

    def __init__(self) -> None:
        self._project_scope = _sdk.Scope()
        # `add_global_event_processor` would put it after Sentry's check for duplicates, which
        # would then drop our event too. tests/hosts/test_sentry.py fails if this list changes.
        global_event_processors.insert(0, _drop_logged_failure)
        signals.worker_stopping.connect(self.flush)

    def keep_project_scope(self) -> None:
        """Keep the tags that were set at start-up, which an attempt's blank context lacks."""
        self._project_scope = _sdk.get_isolation_scope().fork()

    def capture(self) -> dict[str, str] | None:
        """Return the headers of the trace that is under way, if one is."""
        if (_sdk.traces if _streams_spans() else _sdk).get_current_span() is None:
            return None
        return dict(_sdk.get_current_scope().iter_trace_propagation_headers())

    def is_left_to_celery(self, attempt: Attempt) -> bool:
        """Return whether the attempt is one that Sentry's integration for Celery reports."""
        is_celerys = attempt.stored.message is not None
        return is_celerys and _sdk.get_client().get_integration("celery") is not None

    @contextmanager
    def wrap(self, attempt: Attempt) -> Iterator[None]:
        """Give the attempt a scope of its own, and a transaction in its caller's trace."""
        with (
            self._scope_for(attempt.name, attempt.id, attempt.number),
            _transaction(attempt.name, _headers(attempt)) as span,
        ):
            set_data = span.set_attribute if _streams_spans() else span.set_data
            set_data("messaging.destination.name", attempt.claim.queue_name)
            set_data("messaging.message.id", str(attempt.id))
            set_data("messaging.message.retry.count", attempt.failures)
            yield
            has_failed = attempt.outcome.verdict in (Verdict.FAILED, Verdict.RETRY)
            if not _streams_spans():
                span.set_status("internal_error" if has_failed else "ok")
            elif has_failed:
                span.status = "error"

    def report_error(self, error: BaseException) -> None:
        """Send the event for the final failure of the current attempt."""
        attempt = current_attempt.get()
        # Celery's integration sees only what the task itself raises.
        if attempt and attempt.announcer and self.is_left_to_celery(attempt):
            if isinstance(error, Exception):
                return
        with _sdk.new_scope() as scope:
            scope.add_event_processor(_mark_unhandled)
            _sdk.capture_exception(error)

    def report_problem(self, name: str, task_id: int, number: int, problem: Problem) -> None:
        """Send the event for a final failure that left no exception, such as a crash."""
        error = {"type": problem.type, "value": problem.message, "mechanism": _MECHANISM}
        with self._scope_for(name, task_id, number) as scope:
            scope.fingerprint = [name, problem.type]
            if problem.traceback:
                scope.set_extra("traceback", problem.traceback)
            _sdk.capture_event({"level": "error", "exception": {"values": [error]}})

    @contextmanager
    def untraced(self) -> Iterator[None]:
        with _sdk.new_scope() as scope, ExitStack() as stack:
            if _streams_spans():
                # Each query would be sent as a root span. Under an unsampled parent, a count of
                # them would be. tests/hosts/test_sentry.py fails if this private class changes.
                stack.enter_context(_sdk.traces.NoOpStreamedSpan(scope=scope))
            yield

    def flush(self, **kwargs: object) -> None:
        """Send what is waiting, as a process that is slow to exit is killed before `atexit`."""
        _sdk.flush()

    @contextmanager
    def _scope_for(self, name: str, task_id: int, number: int) -> Iterator[sentry_sdk.Scope]:
        scope = self._project_scope.fork()
        scope.clear_breadcrumbs()
        scope.set_new_propagation_context()
        scope.set_transaction_name(name, source="task")
        scope.set_context("bgtask", {"name": name, "id": task_id, "attempt": number})
        scope.add_event_processor(_mask_variables)
        with use_isolation_scope(scope), use_scope(_sdk.Scope()):
            yield scope


def _headers(attempt: Attempt) -> dict[str, str]:
    try:
        captured = middleware.decode_captured(attempt.stored.captured, fetch=False)
    except Undecodable:  # The runner meets this too, and fails the task.
        return {}
    return dict(captured.get(Sentry.KEY, {}))


def _streams_spans() -> bool:
    """Return whether spans are sent one by one, which is all that version 3 does."""
    is_chosen = _sdk.get_client().options.get("trace_lifecycle") == "stream"
    return is_chosen or not hasattr(_sdk, "start_transaction")


def _transaction(name: str, headers: dict[str, str]) -> Any:
    if not _streams_spans():
        return _sdk.start_transaction(_sdk.continue_trace(headers, _OP, name, "task", _ORIGIN))
    _sdk.traces.continue_trace(headers)
    labels = {"sentry.op": _OP, "sentry.origin": _ORIGIN, "sentry.segment.name.source": "task"}
    return _sdk.traces.start_span(name, labels, parent_span=None)


def _drop_logged_failure(event: Any, hint: dict[str, Any]) -> Any:
    """Drop the event that Sentry may make of a failure's log line, as that has its own."""
    return None if hasattr(hint.get("log_record"), "bgtask_error") else event


def _mark_unhandled(event: Any, hint: object) -> Any:
    event["exception"]["values"][-1]["mechanism"].update(_MECHANISM)
    return event


def _mask_variables(event: Any, hint: object) -> Any:
    """Mask the local variables that look secret, or that may hold a call's arguments unnamed."""
    for kind in ("exception", "threads"):
        for each in event.get(kind, {}).get("values", ()):
            for frame in (each.get("stacktrace") or {}).get("frames", ()):
                variables = frame.pop("vars", None)
                if variables and not (frame.get("module") or "").startswith("django_bgtasks."):
                    frame["vars"] = _masked(variables)
    return event


def _masked(value: object) -> object:
    if isinstance(value, dict):
        return {k: MASK if k == "args" or looks_secret(k) else _masked(v) for k, v in value.items()}
    return list(map(_masked, value)) if isinstance(value, list) else value
