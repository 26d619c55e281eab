"""Builds the `Request` through which Celery's worker reports what its tracer cannot."""

from types import SimpleNamespace

import celery
from celery.worker.request import Request
from kombu.utils.imports import symbol_by_name

from django_bgtasks.celery import messages


def build(task: celery.Task, request: messages.Request, **callbacks: object) -> Request:
    """Return an instance of the task's own `Request` class."""
    canvas = {name: request.get(name) for name in ("callbacks", "errbacks", "chain", "chord")}
    body = request["args"], request["kwargs"], canvas
    message = SimpleNamespace(
        headers=request,
        body=body,
        payload=body,
        delivery_info=request["delivery_info"],
        properties=request["properties"],
    )
    return symbol_by_name(task.Request)(
        message, hostname=request["hostname"], app=task.app, task=task, decoded=True, **callbacks
    )
