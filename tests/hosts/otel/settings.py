from opentelemetry import trace
from opentelemetry.instrumentation.psycopg import PsycopgInstrumentor
from opentelemetry.instrumentation.sqlite3 import SQLite3Instrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from tests.settings import *  # noqa: F403
from tests.settings import INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "tests.hosts.otel"]
BGTASKS = {"MIDDLEWARE": ["django_bgtasks.otel.TracingMiddleware"]}


def describe(span):
    return f"span: {'child' if span.parent else 'root'} {span.name}\n"


provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(formatter=describe)))
trace.set_tracer_provider(provider)
PsycopgInstrumentor().instrument(skip_dep_check=True)
SQLite3Instrumentor().instrument()
