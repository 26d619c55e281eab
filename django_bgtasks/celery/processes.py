"""Makes the processes of `run_bgtasks` look to a project like those of `celery worker`."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from celery import Celery, signals
from celery.app import trace
from celery.result import denied_join_result
from django.conf import settings

from django_bgtasks.celery import apps, attempts, soft_limits
from django_bgtasks.worker import logs
from django_bgtasks.worker.supervisor.messages import ChildSpec
from django_bgtasks.worker.thread_connections import ThreadConnections

# A green pool may ask for thousands, but a thread that queries has a connection of its own.
_MOST_GREEN_THREADS = 50


@dataclass(eq=False)
class Worker:
    """Stands in for Celery's worker, as the sender of its signals."""

    app: Celery
    hostname: str
    concurrency: int


def defaults() -> dict[str, int]:
    """Return the options of `run_bgtasks` that Celery's settings ask for."""
    if apps.on_this_broker():
        conf = apps.main().conf
    else:
        # Only the tasks' modules import the app, and a supervisor runs no task code.
        with Celery(set_as_current=False, fixups=[]) as stand_in:
            stand_in.config_from_object(settings, namespace="CELERY")
            conf = stand_in.conf
    pool, given = str(conf.worker_pool).lower(), str(conf.worker_concurrency or "")
    count = int(given) if given.isdecimal() else os.cpu_count() or 2
    if "solo" in pool:
        return {"processes": 1, "threads": 1}
    if "thread" in pool:
        return {"processes": 1, "threads": count}
    if "gevent" in pool or "eventlet" in pool:
        return {"processes": 1, "threads": min(count, _MOST_GREEN_THREADS)}
    options = {"processes": count, "threads": 1}
    if conf.worker_max_tasks_per_child:
        options["max_tasks"] = int(conf.worker_max_tasks_per_child)
    if kilobytes := conf.worker_max_memory_per_child:
        options["max_memory"] = max(int(kilobytes) // 1024, 1)
    return options


@contextmanager
def like_celery(spec: ChildSpec) -> Iterator[None]:
    """Send Celery's worker signals before a child's first task, and after its last."""
    app, hostname = apps.main(), attempts.HOSTNAME
    worker = Worker(app, hostname, spec.config.processes)
    trace.setup_worker_optimizations(app, hostname)
    soft_limits.watcher(os.getpid()).use_signal()
    with _own_connections():
        signals.celeryd_init.send(sender=hostname, instance=worker, conf=app.conf, options={})
        signals.worker_init.send(sender=worker)
        _set_up_logging(spec)
        app.loader.init_worker_process()
        signals.worker_process_init.send(sender=hostname)
        if spec.is_first:
            signals.worker_ready.send(sender=worker)
    with ExitStack() as stack:
        if spec.config.threads == 1:
            # A task that waited for another could wait for ever, and Celery's pool refuses it too.
            stack.enter_context(denied_join_result())
        yield
    with _own_connections():
        signals.worker_process_shutdown.send(sender=hostname, pid=os.getpid(), exitcode=0)


@contextmanager
def _own_connections() -> Iterator[None]:
    """Close the connections that receivers open, which tasks do not share."""
    connections = ThreadConnections()
    yield
    connections.leave()


def _set_up_logging(spec: ChildSpec) -> None:
    """Let the project configure logging. If it has no handler, Celery's records go with ours."""
    details = {"loglevel": logging.WARNING, "logfile": spec.config.logfile, "colorize": False}
    signals.setup_logging.send(sender=None, format=None, **details)
    theirs = logging.getLogger("celery")
    handlers = [*logging.getLogger().handlers, *theirs.handlers]
    if all(isinstance(each, logging.NullHandler) for each in handlers):
        theirs.handlers += logging.getLogger("django_bgtasks").handlers
    logs.logger.addFilter(_without_repeated_traceback)


def _without_repeated_traceback(record: logging.LogRecord) -> bool:
    if (run := attempts.current()) is not None and run.is_logged:
        record.exc_info = record.exc_text = None
    return True
