"""Defines the kombu transport behind `bgtasks://`. It only sends: `run_bgtasks` does the rest."""

from collections.abc import Mapping
from functools import cached_property
from queue import Empty
from typing import Any

from celery import Celery
from django.db import DatabaseError
from kombu import serialization
from kombu.transport import virtual

from django_bgtasks import registry
from django_bgtasks.celery import apps, attempts, control, sending, tasks
from django_bgtasks.celery.blocking import off_event_loop
from django_bgtasks.task.definition import Definition
from django_bgtasks.worker.celery_hooks import SCHEME

# The replies to control calls, by the name of the queue on which the caller is about to listen.
_replies: dict[str, list[dict[str, Any]]] = {}


class Channel(virtual.Channel):  # type: ignore[misc]
    """Stores the tasks that Celery publishes, and answers its control calls on the spot."""

    @cached_property
    def app(self) -> Celery:
        return apps.main()

    @off_event_loop
    def basic_publish(
        self, message: dict[str, Any], exchange: str, routing_key: str, **kwargs: object
    ) -> None:
        headers = message["headers"]
        if "task" in headers and "id" in headers:
            message["properties"]["delivery_info"] = {
                "exchange": exchange,
                "routing_key": routing_key,
            }
            app, definition = self._find(headers["task"])
            for queue in self._queues(app, exchange, routing_key) if exchange else [routing_key]:
                attempts.send(sending.prepare(app, definition, queue, message))
        elif exchange.endswith(".pidbox"):
            self._answer(message)
        elif exchange != self.app.conf.event_exchange:  # Nobody could listen to events.
            raise NotImplementedError(
                f"The broker {SCHEME}:// carries only Celery's tasks, with task_protocol = 2. "
                f"It cannot send a message to {exchange or routing_key!r}."
            )

    def _find(self, name: str) -> tuple[Celery, Definition | None]:
        if isinstance(known := registry.by_name.get(name), tasks.CeleryDefinition):
            return known.celery_task.app, known
        if known is None:
            for app in apps.on_this_broker():
                if name in app.tasks:
                    return app, tasks.declare(app.tasks[name])
        return self.app, known

    def _queues(self, app: Celery, exchange: str, routing_key: str) -> list[str]:
        """Return the queues that an exchange leads to. A worker of Celery's would bind them all."""
        for queue in list(app.amqp.queues.values()):
            if queue.name not in self.state.queue_index:
                queue(self).declare()
        if self.typeof(exchange).type == "fanout":
            raise NotImplementedError(f"The broker {SCHEME}:// cannot broadcast to {exchange!r}.")
        if not (queues := self._lookup(exchange, routing_key)):
            raise LookupError(
                f"No queue in task_queues takes the routing key {routing_key!r} from the exchange "
                f"{exchange!r}, so the task would be lost."
            )
        return sorted(queues)

    def _answer(self, message: Mapping[str, Any]) -> None:
        # This process has just encoded it, so any serializer is safe.
        kind, encoding = message["content-type"], message["content-encoding"]
        body = message["body"]
        call = serialization.loads(body, kind, encoding, accept=[kind])
        replies = control.answer(self.app, call["method"], call["arguments"], call["destination"])
        if reply_to := call.get("reply_to"):
            queue = _replies["{routing_key}.{exchange}".format_map(reply_to)] = []
            for reply in replies:
                kind, encoding, body = serialization.dumps(reply, "json")
                headers = {"ticket": call["ticket"]}
                queue.append(self.prepare_message(body, 0, kind, encoding, headers))
                self._inplace_augment_message(queue[-1], **reply_to)

    def basic_consume(self, queue: str, *args: object, **kwargs: object) -> None:
        """Refuse to wait for anything but a reply, as Flower and `celery events` would for ever."""
        if not queue.endswith(".pidbox"):
            raise NotImplementedError(
                f"Only `manage.py run_bgtasks` can consume from {SCHEME}://, and it sends no "
                "events. To watch tasks, see the admin or `manage.py bgtasks`."
            )
        super().basic_consume(queue, *args, **kwargs)

    def _get(self, queue: str, timeout: float | None = None) -> dict[str, Any]:
        if not _replies.get(queue):
            raise Empty
        return _replies[queue].pop(0)

    def _delete(self, queue: str, *args: object, **kwargs: object) -> None:
        _replies.pop(queue, None)

    def queue_declare(self, queue: str | None = None, passive: bool = False, **kwargs: Any) -> Any:
        """Declare a queue. A passive call is how a monitor asks for its length."""
        declared = super().queue_declare(queue, passive, **kwargs)
        return (
            declared._replace(message_count=control.size(queue)) if passive and queue else declared
        )

    @property
    def client(self) -> "Channel":
        """Stands in for Redis's client, through which projects often read a queue's length."""
        return self

    def llen(self, queue: str) -> int:
        try:
            return control.size(queue)
        except DatabaseError as error:
            # Such code expects a broker that is down, and may run before `migrate` has.
            raise ConnectionError(error) from error

    def _purge(self, queue: str) -> int:
        return control.purge(queue)


class Transport(virtual.Transport):  # type: ignore[misc]
    """Acts as the broker `bgtasks://`. It has no connection of its own, and uses Django's."""

    Channel = Channel
    driver_type = driver_name = SCHEME
    # With a default host, kombu would warn in every process that the URL names none.
    default_connection_params: Mapping[str, object] = {}

    def drain_events(self, connection: object, timeout: float | None = None) -> None:
        """Deliver a reply. None can come later, so there is nothing to wait for."""
        super().drain_events(connection, timeout=0)
