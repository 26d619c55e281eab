"""Enqueues Celery's messages as tasks, inside whatever transaction the sender has open."""

from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, cast

from celery import Celery
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu.serialization import prepare_accept_content
from msgspec.structs import replace

from django_bgtasks import conf, middleware, validators
from django_bgtasks.celery import messages
from django_bgtasks.celery.messages import Envelope
from django_bgtasks.store import eager, enqueue
from django_bgtasks.store.calls import NO_STORED_OPTIONS, Call, EnqueueOptions, StoredOptions
from django_bgtasks.task.definition import Definition


class Route(NamedTuple):
    """Holds what the messages of one task, queue and priority share."""

    options: EnqueueOptions
    fail_on_crash: bool
    accept: set[str]


class Message(NamedTuple):
    """Holds a message that is ready to be stored."""

    route: Route
    payload: str
    envelope: Envelope
    ref: str
    stored: StoredOptions
    run_after: datetime | None
    expires: datetime | None

    def as_call(self) -> Call:
        changes = {name: getattr(self, name) for name in ("ref", "stored", "run_after", "expires")}
        return Call(replace(self.route.options, **changes), self.payload)

    def enqueue(self) -> None:
        options = self.route.options
        if options.is_limited:
            task = enqueue.enqueue(self.as_call())
        else:
            if self.run_after or self.expires:
                options = replace(options, run_after=self.run_after, expires=self.expires)
            # With `fail_on_crash` kept out of the shared options, the task may still be prefetched.
            call = Call(options, self.payload)
            task = enqueue.enqueue_plain(call, ref=self.ref, terms=self.stored.encode())
        if conf.settings.EAGER:
            eager.run([task.pk])


def prepare(
    app: Celery, definition: Definition | None, queue: str, message: Mapping[str, Any]
) -> Message:
    """Check and encode a message. The `definition` is None if the sender lacks the task's code."""
    headers = message["headers"]
    route = route_of(app, definition, headers["task"], queue, message["properties"]["priority"])
    payload, envelope = messages.split(message, route.accept)
    envelope.is_blind = definition is None
    time_limit = (headers.get("timelimit") or [None])[0]
    stored = StoredOptions.from_using(
        {"timeout": float(time_limit)} if time_limit else {},
        fail_on_crash=route.fail_on_crash,
        captured=middleware.capture() if conf.settings.MIDDLEWARE else None,
        message=envelope.encode(),
    )
    ref = validators.ref(str(headers["id"]), "task_id")
    run_after, expires = _moment(app, headers, "eta"), _moment(app, headers, "expires")
    return Message(route, payload, envelope, ref, stored, run_after, expires)


@lru_cache(maxsize=4096)
def route_of(
    app: Celery, definition: Definition | None, name: str, queue: str, priority: int | None
) -> Route:
    queue_name, priority = validators.queue_name(queue, "queue"), _priority(app, queue, priority)
    accept = prepare_accept_content(app.conf.accept_content)
    if definition is None:
        name = validators.task_name(name, "The task's name")
        keep = cast(float, conf.settings.KEEP)
        return Route(EnqueueOptions(name, queue_name, priority, keep), True, accept)
    options = definition.enqueue_options({"queue_name": queue_name, "priority": priority})
    return Route(replace(options, stored=NO_STORED_OPTIONS), options.stored.fail_on_crash, accept)


conf.on_change(route_of.cache_clear)


def _priority(app: Celery, queue: str, priority: int | None) -> int:
    """Keep the order of the project's old broker. Only on RabbitMQ does a queue state its range."""
    number = max(0, min(int(priority or 0), 255))
    declared = app.amqp.queues.get(queue)
    arguments = getattr(declared, "queue_arguments", None) or {}
    if highest := arguments.get("x-max-priority") or getattr(declared, "max_priority", None):
        return round(min(number, highest) * min(1, 100 / highest))
    # On Redis, 0 is the most urgent.
    return -min(number, 100)


def _moment(app: Celery, headers: Mapping[str, Any], name: str) -> datetime | None:
    if not (text := headers.get(name)):
        return None
    moment: datetime = maybe_make_aware(maybe_iso8601(text), app.timezone)
    validators.moment(moment, name)
    return moment
