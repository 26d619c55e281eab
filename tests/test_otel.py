import pytest
from asgiref.sync import async_to_sync
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from django_bgtasks import Snooze, TaskCancelled, TaskTimeout, aenqueue_many, enqueue_many
from django_bgtasks.models import Schedule
from django_bgtasks.otel import TracingMiddleware
from django_bgtasks.testing import run_tasks
from tests.bodies import enqueue, fresh, in_coroutine, raising
from tests.testapp.tasks.basics import echo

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

    send, request, query, attempt = spans()
    assert (attempt.name, attempt.kind) == ("process mail", trace.SpanKind.CONSUMER)
    assert (send.name, send.kind) == ("send mail", trace.SpanKind.PRODUCER)
    assert (send.parent, send.attributes["messaging.message.id"]) == (request.context, str(task.pk))
    assert send.attributes["bgtask.name"] == attempt.attributes["bgtask.name"] == task.name
    assert [link.context.span_id for link in attempt.links] == [send.context.span_id]
    assert (attempt.parent, query.parent) == (None, attempt.context)
    assert attempt.attributes["messaging.message.id"] == str(task.pk)
    assert attempt.attributes["messaging.destination.name"] == "mail"
    assert fresh(task).result == "gold"


def test_a_subclass_can_continue_the_requests_trace(spans, settings):
    settings.BGTASKS = {"MIDDLEWARE": [f"{__name__}.SameTrace"]}
    with span("request"):
        enqueue(lambda: None)
    run_tasks()

    send, request, attempt = spans()
    assert attempt.parent.span_id == send.context.span_id
    assert attempt.context.trace_id == request.context.trace_id


def test_without_an_sdk_nothing_is_stored(monkeypatch):
    monkeypatch.setattr(trace, "get_tracer_provider", trace.NoOpTracerProvider)
    task = enqueue(lambda: None)
    run_tasks()

    assert (task.terms, fresh(task).status) == (None, "succeeded")


@pytest.mark.parametrize("send_all", [enqueue_many, async_to_sync(aenqueue_many)])
@pytest.mark.parametrize(("second_queue", "name"), [("mail", "send mail"), ("sms", "send")])
def test_a_batch_has_one_span_that_its_attempts_link_to(spans, send_all, second_queue, name):
    with span("request"):
        send_all(echo.using(queue_name=each).prepare(1) for each in ("mail", second_queue))
    run_tasks()

    send, request, *attempts = spans()
    assert (send.name, send.parent) == (name, request.context)
    assert send.attributes["messaging.batch.message_count"] == 2
    assert [each.links[0].context.span_id for each in attempts] == [send.context.span_id] * 2


def test_an_async_enqueue_is_part_of_its_request(spans):
    with span("request"):
        async_to_sync(echo.aenqueue)(1)

    send, request = spans()
    assert (send.name, send.parent) == ("send default", request.context)


def test_a_trace_neither_separates_unique_calls_nor_stays_in_a_schedule():
    with span("first"):
        first = echo.using(unique=True).enqueue(1)
        schedule = Schedule.objects.create(
            name="nightly", task_name=echo.name, args=[1], cron="0 3 * * *"
        )
    with span("second"):
        second = echo.using(unique=True).enqueue(1)

    assert first.pk == second.pk
    assert "traceparent" in first.terms
    assert "traceparent" not in schedule.call


@both_kinds
@pytest.mark.parametrize("error", [ValueError("no"), TaskTimeout("no")])
def test_each_failed_attempt_is_an_error(spans, kind, error):
    enqueue(kind(raising(error)), retries=1)
    run_tasks(delayed=True)

    assert [
        (each.attributes["bgtask.attempt"], each.status.is_ok, each.attributes["error.type"])
        for each in spans()[1:]
    ] == [(attempt, False, type(error).__name__) for attempt in (1, 2)]
    assert [event.name for event in spans()[1].events] == ["exception"]


@pytest.mark.parametrize("error", [Snooze(60), TaskCancelled()])
def test_a_snooze_or_a_stop_is_no_error(spans, error):
    errors = [error]

    def body():
        if errors:
            raise errors.pop()

    enqueue(body)
    run_tasks()

    assert spans()[1].status.is_ok
    assert spans()[1].attributes["bgtask.stopped_by"] == type(error).__name__
