"""Traces tasks with OpenTelemetry."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from django.core.exceptions import ImproperlyConfigured

from django_bgtasks.exceptions import Interruption, Snooze, TaskTimeout
from django_bgtasks.middleware import Middleware
from django_bgtasks.store.attempt import Problem, current_attempt

if TYPE_CHECKING:
    from django_bgtasks.context.running import TaskContext
    from django_bgtasks.tracing import Sending

try:
    from opentelemetry import context, propagate, trace
except ImportError as error:
    raise ImproperlyConfigured(
        "Tracing needs the `otel` extra. Run: pip install 'django-bgtasks[otel]'"
    ) from error


class TracingMiddleware(Middleware):
    """Makes a span of each enqueue, and of each attempt, which links to the former."""

    # A task may start days later, or enqueue itself for ever, so each attempt begins a trace.
    # A subclass that sets this makes the attempt a child of the enqueuing span as well.
    continues_trace = False
    is_tracer = True

    def __init__(self) -> None:
        self.tracer = trace.get_tracer("django_bgtasks")

    def capture(self) -> dict[str, str] | None:
        carrier: dict[str, str] = {}
        propagate.inject(carrier)
        return carrier or None

    @contextmanager
    def wrap_send(self, sending: "Sending") -> Iterator[None]:
        """Run an enqueue in a producer's span."""
        name, attributes = _describe_send(sending)
        with self.tracer.start_as_current_span(
            name, kind=trace.SpanKind.PRODUCER, attributes=attributes
        ) as span:
            try:
                yield
            except Exception as error:
                span.set_attribute("error.type", Problem.of(error).type)
                raise
            finally:
                # Only now are the ids known, and the queues of a stream of calls.
                name, attributes = _describe_send(sending)
                span.update_name(name)
                span.set_attributes(attributes)

    @contextmanager
    def wrap(self, task: "TaskContext", captured: dict[str, str] | None) -> Iterator[None]:
        caller_context = propagate.extract(captured or {})
        origin = trace.get_current_span(caller_context).get_span_context()
        span = self.tracer.start_span(
            f"process {task.queue_name}",
            context=caller_context if self.continues_trace else context.Context(),
            kind=trace.SpanKind.CONSUMER,
            links=[trace.Link(origin)] if origin.is_valid else [],
            attributes={
                **_operation("process"),
                "messaging.destination.name": task.queue_name,
                "messaging.message.id": str(task.id),
                "bgtask.name": task.name,
                "bgtask.attempt": task.attempt,
            },
        )
        # Built on the caller's context, so that the task sees the caller's baggage.
        token = context.attach(trace.set_span_in_context(span, caller_context))
        try:
            yield
        except BaseException as error:
            _record_exception(span, error)
            raise
        finally:
            context.detach(token)
            span.end()


def _operation(name: str) -> dict[str, str | int]:
    return {
        "messaging.system": "django_bgtasks",
        "messaging.operation.name": name,
        "messaging.operation.type": name,
    }


def _describe_send(sending: "Sending") -> tuple[str, dict[str, str | int]]:
    """Return a producer span's name and attributes. A batch has those that all its calls share."""
    name, attributes = "send", _operation("send")
    if len(sending.queue_names) == 1:
        [queue_name] = sending.queue_names
        name, attributes["messaging.destination.name"] = f"send {queue_name}", queue_name
    if len(sending.names) == 1:
        [attributes["bgtask.name"]] = sending.names
    if sending.ids and sending.is_batch:
        attributes["messaging.batch.message_count"] = len(sending.ids)
    elif sending.ids:
        attributes["messaging.message.id"] = str(sending.ids[0])
    return name, attributes


def _record_exception(span: trace.Span, error: BaseException) -> None:
    """Mark the span as failed, unless a snooze, a cancel or a deploy stopped the attempt."""
    if (attempt := current_attempt.get()) is not None:
        error = attempt.reason_for(error)
    if isinstance(error, Snooze | Interruption) and not isinstance(error, TaskTimeout):
        span.set_attribute("bgtask.stopped_by", type(error).__name__)
        return
    problem = Problem.of(error)
    span.set_attribute("error.type", problem.type)
    span.set_status(trace.StatusCode.ERROR, problem.message)
    span.record_exception(error)
