"""Registers the functions made with Django's `@task` as tasks of this queue."""

from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, wraps
from types import MethodType
from typing import TYPE_CHECKING, ClassVar

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver

from django_bgtasks import options, registry, validators
from django_bgtasks.backend import framework
from django_bgtasks.backend.framework import BaseTaskBackend, task_backends
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.store.attempt import Attempt, current_attempt
from django_bgtasks.task.definition import Definition
from django_bgtasks.task.wrapper import BackgroundTask

if TYPE_CHECKING:
    from django_bgtasks.backend.attempts import Caller
    from django_bgtasks.backend.results import DjangoTask

_BACKEND_OPTIONS = {
    name: options.DECORATOR[name]
    for name in ("retries", "backoff", "retry_on", "timeout", *options.HOOKS, "on_crash", "keep")
}


class QueueBackend(BaseTaskBackend):
    """Marks a backend as this queue's, and holds the defaults that it gives its tasks."""

    def defaults(self) -> Mapping[str, object]:
        """Return the checked `OPTIONS`."""
        try:
            validators.clean(self.options, _BACKEND_OPTIONS, f"TASKS[{self.alias!r}]['OPTIONS']")
        except InvalidOption as error:
            raise ImproperlyConfigured(error) from None
        return self.options


class Declaration:
    """Joins a function to the options of one backend. Only that of its own is registered."""

    by_function: ClassVar[dict[object, "Declaration"]] = {}
    by_definition: ClassVar[dict[Definition, "Declaration"]] = {}
    background: BackgroundTask[..., object]

    def __init__(
        self,
        task: "DjangoTask",
        backend: QueueBackend,
        extras: Mapping[str, object],
        *,
        is_own: bool,
    ) -> None:
        self.task, self.extras = task, extras
        self._sender, self._alias = type(backend), backend.alias
        given = {"retries": 0, **backend.defaults(), **extras}
        given |= {"queue_name": task.queue_name, "priority": int(task.priority)}
        for option in options.HOOKS:
            if isinstance(hook := given.get(option), framework.Task):
                # Its own `name` lacks the module.
                known = self.by_function.get(hook.func)
                given[option] = known.background.name if known else hook.module_path
        # A bound method has the function's signature, less `context`, which no caller gives.
        as_enqueued = MethodType(task.func, self) if task.takes_context else task.func
        definition = Definition(as_enqueued, given, wraps(task.func)(self._body()))
        definition.check_schedule()
        # A worker sets the deadline before it looks at the backend, so the call takes it along.
        using = {} if is_own else {"backend": self._alias, "timeout": definition.resolved.timeout}
        self.background = definition.task = BackgroundTask(definition, using)
        self._cached_using = lru_cache(maxsize=64)(self._using)
        self.on_other_backends: dict[str, Declaration] = {}
        if is_own:
            definition.for_backend = lambda alias: self.on(alias).background.definition
            registry.register(definition)
            self.by_function[task.func] = self.by_definition[definition] = self

    @cached_property
    def caller(self) -> "Caller":
        # That module imports the models, and `@task` may be used before the apps are loaded.
        from django_bgtasks.backend.attempts import Caller

        queue_name = self.background.definition.declared["queue_name"]
        return Caller(self.task, self._sender, self._alias, queue_name)

    def on(self, alias: str | None) -> "Declaration":
        """Return the function with the options of `alias`, or its own if that is not this queue."""
        if alias is None or alias == self._alias or alias not in task_backends:
            return self
        if alias not in self.on_other_backends:
            if not isinstance(backend := task_backends[alias], QueueBackend):
                return self
            other = Declaration(self.task, backend, self.extras, is_own=False)
            self.on_other_backends[alias] = other
        return self.on_other_backends[alias]

    def configured_as(self, task: "DjangoTask") -> BackgroundTask[..., object]:
        """Return the registered task with what Django's `using()` changed."""
        placed = self._cached_using(task.queue_name, int(task.priority))
        return placed if task.run_after is None else placed.using(run_after=task.run_after)

    def _using(self, queue_name: str, priority: int) -> BackgroundTask[..., object]:
        return self.background.using(queue_name=queue_name, priority=priority)

    def _body(self) -> Callable[..., object]:
        """Return the function that a worker runs in place of the task's own."""

        def body(*args: object, **kwargs: object) -> object:
            caller, attempt = self._running()
            return caller.call(attempt, args, kwargs)

        async def async_body(*args: object, **kwargs: object) -> object:
            caller, attempt = self._running()
            return await caller.acall(attempt, args, kwargs)

        return async_body if iscoroutinefunction(self.task.func) else body

    def _running(self) -> tuple["Caller", Attempt]:
        if (attempt := current_attempt.get()) is None:
            raise RuntimeError(f"Only a worker runs this. Use {self.task.name}.call() instead.")
        if attempt.terms is None:
            return self.caller, attempt
        return self.on(attempt.stored.backend).caller, attempt


@receiver(setting_changed)
def _forget_other_backends(setting: str, **kwargs: object) -> None:
    if setting in ("TASKS", "BGTASKS"):
        for declaration in Declaration.by_definition.values():
            declaration.on_other_backends.clear()
