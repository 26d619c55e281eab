"""Sets up Sentry and OpenTelemetry as their docs say for Celery. Both report to the ledger."""

import sentry_sdk
from celery import signals
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from tests.ledger import record


class ToLedger(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        for item in envelope.items:
            body = item.payload.json or {}
            if item.type == "event":
                record("sentry error", type=body["exception"]["values"][-1]["type"])
            elif item.type == "transaction":
                record("sentry task", name=body["transaction"])
            elif item.type == "span":
                for span in body["items"]:
                    if span["is_segment"]:
                        record("sentry task", name=span["name"])


class SpansToLedger(SpanProcessor):
    def on_end(self, span):
        record("span", name=span.name, trace=span.context.trace_id)


sentry_sdk.init("http://key@sentry.invalid/1", transport=ToLedger, traces_sample_rate=1)


@signals.worker_process_init.connect
def instrument(**kwargs):
    provider = TracerProvider()
    provider.add_span_processor(SpansToLedger())
    CeleryInstrumentor().instrument(tracer_provider=provider)
