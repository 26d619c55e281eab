"""The methods that Django calls on a task backend."""

import sys
from collections.abc import Mapping
from dataclasses import fields
from types import ModuleType
from typing import Any

import django.tasks
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.tasks import signals, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.utils.json import normalize_json

from django_bgtasks import options, registry
from django_bgtasks.backend import results
from django_bgtasks.backend.declarations import Declaration
from django_bgtasks.backend.results import DjangoTask, Result
from django_bgtasks.exceptions import InvalidOption, UnknownTask
from django_bgtasks.store.calls import StoredOptions

_FIELDS = {field.name for field in fields(DjangoTask)}
_SHARED_OPTIONS = {
    name: options.DECORATOR[name]
    for name in ("retries", "backoff", "retry_on", "timeout", "on_failure", "on_crash", "keep")
}


class Task(DjangoTask):
    """Registers its function with the worker, and takes this queue's options beside Django's."""

    __slots__ = ()

    def __init__(self, **given: Any) -> None:
        extras = {name: given.pop(name) for name in list(given) if name not in _FIELDS}
        super().__init__(**given)
        if isinstance(backend := self.get_backend(), Backend):
            backend.declare(self, extras)


class Backend(BaseTaskBackend):
    task_class = Task
    supports_async_task = True
    supports_defer = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        # Without QUEUES, any name will do.
        super().__init__(alias, {"QUEUES": [], **params})

    def validate_task(self, task: DjangoTask) -> None:
        super().validate_task(task)
        try:
            options.queue_name(task.queue_name)
        except (TypeError, ValueError) as error:
            raise InvalidTask(str(error)) from None

    def enqueue(self, task: DjangoTask, args: Any, kwargs: Any) -> Any:
        # Only Django's part, as the queue's name is checked once where it is first used.
        super().validate_task(task)
        # What Django's own backends accept, and no more, so that the code runs on those too.
        args, kwargs = normalize_json(args), normalize_json(kwargs)
        adopter = self if task.func in Declaration.by_function else _first_backend()
        declaration = adopter.declare(task, {})
        row = declaration.on(self.alias).configured_as(task).enqueue(*args, **kwargs)
        result = results.of_row(row, task, self.alias)
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Result:
        from django_bgtasks.models import Task as TaskRow

        text = str(result_id).strip()
        is_id = text.isdecimal() and len(text) < 20 and int(text) <= options.LARGEST_ID
        if not is_id or (row := TaskRow.objects.filter(pk=int(text)).first()) is None:
            raise TaskResultDoesNotExist(result_id)
        try:
            declaration = Declaration.by_definition.get(registry.find(row.name))
        except UnknownTask as error:
            raise TaskResultDoesNotExist(f"{result_id}: {error}") from None
        if declaration is None:
            raise TaskResultDoesNotExist(f"{result_id}: {row.name} is not made with @task.")
        alias = declaration.on(StoredOptions.decode(row.terms).backend).alias
        return results.of_row(row, declaration.as_stored(row, alias), alias)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        try:
            self.defaults()
        except ImproperlyConfigured as error:
            return [checks.Error(str(error), id="bgtasks.E020")]
        return []

    def declare(self, task: DjangoTask, extras: Mapping[str, Any]) -> Declaration:
        """Register the task's function, unless it is already."""
        if (known := Declaration.by_function.get(task.func)) is None:
            return Declaration(task, self, extras, is_own=True)
        if task.takes_context != known.task.takes_context or extras not in ({}, known.extras):
            raise InvalidTask(
                f"{task.module_path} is already a task, with other options. "
                "Write a second function that calls it."
            )
        return known

    def adopt_tasks(self) -> None:
        """Register the imported tasks of other backends, which `using(backend=...)` sends here."""
        modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
        for module in modules:
            for value in list(vars(module).values()):
                # `isinstance` would set up each lazy object that it meets.
                if issubclass(type(value), django.tasks.Task):
                    self._adopt(value)

    def _adopt(self, task: DjangoTask) -> None:
        try:
            _first_backend().declare(task, {})
        except (TypeError, InvalidTask):
            # Its own backend may run it. Sending it here raises this error, in the caller.
            return

    def defaults(self) -> Mapping[str, Any]:
        """Return the checked `OPTIONS`."""
        where = f"TASKS[{self.alias!r}]['OPTIONS']"
        try:
            options.clean(self.options, _SHARED_OPTIONS, where)
        except InvalidOption as error:
            raise ImproperlyConfigured(error) from None
        return self.options


def _first_backend() -> Backend:
    """Return the backend that adopts the tasks of others, which every process must agree on."""
    return next(each for each in task_backends.all() if isinstance(each, Backend))
