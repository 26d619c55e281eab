"""Connects the queue to the project's tracers: Sentry, and middleware that sets `is_tracer`.

A trace is added to a call as it is enqueued, not as it is prepared, so it is no part of a `unique`
key or of a schedule. A tracer's library is used only if the project has imported it.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from msgspec.structs import replace

from django_bgtasks import codec, middleware
from django_bgtasks.conf import settings
from django_bgtasks.store.attempt import Attempt
from django_bgtasks.store.calls import Call, EnqueueOptions

if TYPE_CHECKING:
    from django_bgtasks.tracing.sentry import Sentry


@dataclass
class Sending:
    """Describes one `enqueue()` or `enqueue_many()` to a tracer. It fills as that goes on."""

    is_batch: bool
    names: set[str] = field(default_factory=set)
    queue_names: set[str] = field(default_factory=set)
    ids: list[int] = field(default_factory=list)


def is_sentry_imported() -> bool:
    return "sentry_sdk" in sys.modules


def may_be_on() -> bool:
    return is_sentry_imported() or bool(settings.MIDDLEWARE)


def active_sentry() -> "Sentry | None":
    """Return the link to Sentry, if the project has called `sentry_sdk.init()`."""
    sdk = sys.modules.get("sentry_sdk")
    # Version 1 has no `is_initialized`, and nor has a module that another thread is importing.
    is_on = sdk is not None and hasattr(sdk, "is_initialized") and sdk.is_initialized()
    return _load_sentry() if is_on else None


@cache
def _load_sentry() -> "Sentry":
    from django_bgtasks.tracing.sentry import Sentry

    return Sentry()


@contextmanager
def send(calls: Iterable[Call], sending: Sending) -> Iterator[Iterable[Call]]:
    """Yield `calls` with the current traces added, inside each tracer's span for sending them."""
    with ExitStack() as stack:
        traces: dict[str, object] = {}
        if (link := active_sentry()) and (headers := link.capture()):
            traces[link.KEY] = headers
        tracers = middleware.tracers()
        for path, tracer in tracers.items():
            stack.enter_context(tracer.wrap_send(sending))
            if (value := tracer.capture()) is not None:
                traces[path] = value
        yield _with_traces(calls, traces, sending) if traces or tracers else calls


def _with_traces(
    calls: Iterable[Call], traces: dict[str, object], sending: Sending
) -> Iterator[Call]:
    # Calls that share one `EnqueueOptions` are stored much faster.
    @lru_cache(maxsize=256)
    def traced(options: EnqueueOptions) -> EnqueueOptions:
        sending.names.add(options.name)
        sending.queue_names.add(options.queue_name)
        if not traces:
            return options
        captured = middleware.decode_captured(options.stored.captured, fetch=False)
        return options.with_captured(codec.encode(captured | traces))

    for call in calls:
        # The store refuses anything else, with advice.
        yield replace(call, options=traced(call.options)) if isinstance(call, Call) else call


def wrap(attempt: Attempt) -> AbstractContextManager[None]:
    """Return Sentry's wrapper for an attempt. It is outermost, so as to see the outcome."""
    link = active_sentry()
    return link.wrap(attempt) if link and not link.is_left_to_celery(attempt) else nullcontext()


@contextmanager
def untraced() -> Iterator[None]:
    """Make no spans of the queries in the block, which are the queue's own."""
    with ExitStack() as stack:
        if link := active_sentry():
            stack.enter_context(link.untraced())
        if otel := sys.modules.get("opentelemetry.instrumentation.utils"):
            stack.enter_context(otel.suppress_instrumentation())
        yield
