"""A function made with Django's `@task`, as the worker knows it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields
from functools import lru_cache, wraps
from types import MethodType
from typing import TYPE_CHECKING, Any, ClassVar

import django.tasks
from asgiref.sync import iscoroutinefunction, sync_to_async
from django.core.signals import setting_changed
from django.db import Error
from django.dispatch import receiver
from django.tasks import TaskContext, task_backends

from django_bgtasks import registry
from django_bgtasks.backend import claimed, results
from django_bgtasks.backend.attempts import TaskSignals
from django_bgtasks.backend.claimed import ClaimedRow
from django_bgtasks.backend.results import DjangoTask
from django_bgtasks.store.attempt import Attempt, current_attempt
from django_bgtasks.store.calls import StoredOptions
from django_bgtasks.task.definition import Definition
from django_bgtasks.task.wrapper import BackgroundTask

if TYPE_CHECKING:
    from django_bgtasks.backend.contract import Backend
    from django_bgtasks.models import Task


class Declaration:
    """A function with the options of one backend. Only that of its own backend is registered."""

    by_function: ClassVar[dict[Callable[..., Any], "Declaration"]] = {}
    by_definition: ClassVar[dict[Definition, "Declaration"]] = {}
    background: BackgroundTask[..., Any]

    def __init__(
        self, task: DjangoTask, backend: "Backend", extras: Mapping[str, Any], *, is_own: bool
    ) -> None:
        self.task, self.extras = task, extras
        self.sender, self.alias = type(backend), backend.alias
        self._as_declared = _with(task, backend=self.alias, run_after=None)
        # A bound method has the function's signature, less its first parameter.
        as_enqueued = MethodType(task.func, self) if task.takes_context else task.func
        body = self._async_body() if iscoroutinefunction(task.func) else self._body()
        given = {"retries": 0, **backend.defaults(), **extras}
        given |= {"queue_name": task.queue_name, "priority": int(task.priority)}
        if isinstance(hook := given.get("on_failure"), django.tasks.Task):
            # Its own `name` lacks the module.
            known = self.by_function.get(hook.func)
            given["on_failure"] = known.background.name if known else hook.module_path
        definition = Definition(as_enqueued, given, wraps(task.func)(body))
        definition.check_schedule()
        # A worker sets the deadline before it looks at the backend, so the call takes it along.
        using = {} if is_own else {"backend": self.alias, "timeout": definition.resolved.timeout}
        self.background = definition.task = BackgroundTask(definition, using)
        self._queue_name = definition.declared["queue_name"]
        self._placed = lru_cache(maxsize=64)(self._place)
        self.elsewhere: dict[str, Declaration] = {}
        if is_own:
            definition.for_backend = lambda alias: self.on(alias).background.definition
            registry.register(definition)
            self.by_function[task.func] = self.by_definition[definition] = self

    def on(self, alias: str | None) -> "Declaration":
        """Return the function with the options of `alias`, or its own if that is not this queue."""
        if alias is None or alias == self.alias or alias not in task_backends.settings:
            return self
        if alias not in self.elsewhere:
            backend: Any = task_backends[alias]
            if not hasattr(backend, "declare"):
                return self
            self.elsewhere[alias] = Declaration(self.task, backend, self.extras, is_own=False)
        return self.elsewhere[alias]

    def configured_as(self, task: DjangoTask) -> "BackgroundTask[..., Any]":
        """Return the registered task with what Django's `using()` changed."""
        placed = self._placed(task.queue_name, int(task.priority))
        return placed if task.run_after is None else placed.using(run_after=task.run_after)

    def as_stored(self, row: "Task | ClaimedRow", alias: str) -> DjangoTask:
        run_after = None if row.run_after == row.created_at else row.run_after
        task = self._in(row.queue_name, row.priority)
        if run_after is None and alias == task.backend:
            return task
        return _with(task, run_after=run_after, backend=alias)

    def _place(self, queue_name: str, priority: int) -> "BackgroundTask[..., Any]":
        return self.background.using(queue_name=queue_name, priority=priority)

    def _in(self, queue_name: str, priority: int) -> DjangoTask:
        task = self._as_declared
        if queue_name != self._queue_name:
            return _with(task, queue_name=queue_name, priority=priority)
        return task if priority == task.priority else _with(task, priority=priority)

    def _body(self) -> Callable[..., Any]:
        function, takes_context = self.task.func, self.task.takes_context

        def body(*args: Any, **kwargs: Any) -> Any:
            announcer = self._announcer(args, kwargs)
            if takes_context or announcer.may_query:
                self._start_in_full(announcer)
            else:
                announcer.announce_start()
            if takes_context:
                args = (TaskContext(task_result=announcer.result), *args)
            return announcer.normalised(function(*args, **kwargs))

        return body

    def _async_body(self) -> Callable[..., Any]:
        function, takes_context = self.task.func, self.task.takes_context

        async def body(*args: Any, **kwargs: Any) -> Any:
            announcer = self._announcer(args, kwargs)
            if announcer.may_query or (takes_context and not self._fill_in_at_once(announcer)):
                await sync_to_async(self._start_in_full)(announcer)
            else:
                announcer.announce_start()
            if takes_context:
                args = (TaskContext(task_result=announcer.result), *args)
            return announcer.normalised(await function(*args, **kwargs))

        return body

    def _announcer(self, args: Any, kwargs: dict[str, Any]) -> TaskSignals:
        attempt: Attempt = current_attempt.get()  # type: ignore[assignment]
        sent_to = (
            self if attempt.terms is None else self.on(StoredOptions.decode(attempt.terms).backend)
        )
        task = sent_to._in(attempt.claim.queue_name, -attempt.claim_order)
        return TaskSignals(attempt, sent_to.sender, results.of_attempt(attempt, task, args, kwargs))

    def _start_in_full(self, announcer: TaskSignals) -> None:
        """First fill in the times and the earlier errors. An outage does not fail the task."""
        with suppress(Error):
            if row := claimed.read(announcer.attempt):
                self._fill_in(announcer, row)
        announcer.announce_start()

    def _fill_in_at_once(self, announcer: TaskSignals) -> bool:
        """Return False if that needs a query, for which a coroutine must go to a thread."""
        if (row := claimed.at_hand(announcer.attempt)) is None or row.error_type:
            return False
        self._fill_in(announcer, row)
        return True

    def _fill_in(self, announcer: TaskSignals, row: ClaimedRow) -> None:
        task = self.as_stored(row, announcer.result.backend)
        results.change(announcer.result, task=task, **results.history_of(row))


@receiver(setting_changed)
def _forget_other_backends(setting: str, **kwargs: object) -> None:
    if setting in ("TASKS", "BGTASKS"):
        for declaration in Declaration.by_definition.values():
            declaration.elsewhere.clear()


def _with(task: DjangoTask, **changes: Any) -> DjangoTask:
    """Copy without validating: an operator may have moved the task to a queue not in QUEUES."""
    copy = object.__new__(type(task))
    for field in fields(task):
        object.__setattr__(copy, field.name, changes.get(field.name, getattr(task, field.name)))
    return copy
