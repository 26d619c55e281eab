import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from django_bgtasks import Snooze, TaskCancelled, TaskTimeout
from django_bgtasks.otel import TracingMiddleware
from django_bgtasks.testing import run_tasks
from tests.bodies import enqueue, fresh, in_coroutine, raising

pytestmark = [pytest.mark.django_db, pytest.mark.once]

both_kinds = pytest.mark.parametrize("kind", [lambda body: body, in_coroutine])


class SameTrace(TracingMiddleware):
    continues_trace = True


@pytest.fixture(autouse=True)
def spans(monkeypatch, settings):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    settings.BGTASKS = {"MIDDLEWARE": ["django_bgtasks.otel.TracingMiddleware"]}
    return exporter.get_finished_spans


def span(name):
    return trace.get_tracer("shop").start_as_current_span(name)


@both_kinds
def test_an_attempt_is_linked_to_the_request_and_parent_to_its_own_spans(spans, kind):
    def body():
        with span("query"):
            return baggage.get_baggage("plan")

    token = context.attach(baggage.set_baggage("plan", "gold"))
    with span("request"):
        task = enqueue(kind(body), queue_name="mail")
    context.detach(token)
    run_tasks()

    request, query, attempt = spans()
    assert (attempt.name, attempt.kind) == (f"process {task.name}", trace.SpanKind.CONSUMER)
    assert [link.context.span_id for link in attempt.links] == [request.context.span_id]
    assert (attempt.parent, query.parent) == (None, attempt.context)
    assert attempt.attributes["messaging.message.id"] == str(task.pk)
    assert attempt.attributes["messaging.destination.name"] == "mail"
    assert fresh(task).result == "gold"


def test_a_subclass_can_continue_the_requests_trace(spans, settings):
    settings.BGTASKS = {"MIDDLEWARE": [f"{__name__}.SameTrace"]}
    with span("request"):
        enqueue(lambda: None)
    run_tasks()

    request, attempt = spans()
    assert attempt.parent.span_id == request.context.span_id
    assert attempt.context.trace_id == request.context.trace_id


def test_outside_a_trace_nothing_is_stored(spans):
    task = enqueue(lambda: None)
    run_tasks()

    assert (task.terms, [attempt.links for attempt in spans()]) == (None, [()])


@both_kinds
@pytest.mark.parametrize("error", [ValueError("no"), TaskTimeout("no")])
def test_each_failed_attempt_is_an_error(spans, kind, error):
    enqueue(kind(raising(error)), retries=1)
    run_tasks(delayed=True)

    assert [
        (each.attributes["bgtask.attempt"], each.status.is_ok, each.attributes["error.type"])
        for each in spans()
    ] == [(attempt, False, type(error).__name__) for attempt in (1, 2)]
    assert [event.name for event in spans()[0].events] == ["exception"]


@pytest.mark.parametrize("error", [Snooze(60), TaskCancelled()])
def test_a_snooze_or_a_stop_is_no_error(spans, error):
    errors = [error]

    def body():
        if errors:
            raise errors.pop()

    enqueue(body)
    run_tasks()

    assert spans()[0].status.is_ok
    assert spans()[0].attributes["bgtask.stopped_by"] == type(error).__name__
