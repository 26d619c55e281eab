"""Implements the methods that Django calls on a task backend."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from types import ModuleType
from typing import TYPE_CHECKING, Any

from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from django_bgtasks import registry, validators
from django_bgtasks.backend import framework
from django_bgtasks.backend.declarations import Declaration, QueueBackend
from django_bgtasks.backend.framework import (
    InvalidTask,
    TaskResultDoesNotExist,
    normalize_json,
    signals,
    task_backends,
)
from django_bgtasks.exceptions import UnknownTask
from django_bgtasks.store.calls import StoredOptions

if TYPE_CHECKING:
    from django_bgtasks.backend.results import DjangoTask, Result
else:
    DjangoTask = framework.Task

_FIELDS = {field.name for field in fields(framework.Task)}


class Task(DjangoTask):
    """Registers its function with the worker, and takes this queue's options beside Django's."""

    __slots__ = ()

    def __init__(self, **given: Any) -> None:
        extras = {name: given.pop(name) for name in list(given) if name not in _FIELDS}
        super().__init__(**given)
        if isinstance(backend := self.get_backend(), Backend):
            backend.declare(self, extras)


class Backend(QueueBackend):
    """Runs the tasks of `django.tasks` on this queue."""

    task_class = Task
    supports_async_task = True
    supports_defer = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, object]) -> None:
        # Without QUEUES, any name will do.
        super().__init__(alias, {"QUEUES": [], **params})

    def validate_task(self, task: DjangoTask) -> None:
        super().validate_task(task)
        try:
            validators.queue_name(task.queue_name)
        except (TypeError, ValueError) as error:
            raise InvalidTask(str(error)) from None

    def enqueue(self, task: DjangoTask, args: Any, kwargs: Any) -> Any:
        # Only Django's part, as the queue's name is checked once where it is first used.
        super().validate_task(task)
        # Accept only what Django's own backends accept, so that the code runs on those too.
        args, kwargs = normalize_json(args), normalize_json(kwargs)
        backend = self if task.func in Declaration.by_function else _first_backend()
        declaration = backend.declare(task, {}).on(self.alias)
        row = declaration.configured_as(task).enqueue(*args, **kwargs)
        result = declaration.caller.results.of_row(row, task)
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> "Result":
        # Django loads its backends for `@task`, which may be before the apps are loaded.
        from django_bgtasks import models

        text = str(result_id).strip()
        is_id = text.isdecimal() and len(text) < 20 and int(text) <= validators.LARGEST_ID
        if not is_id or (row := models.Task.objects.filter(pk=int(text)).first()) is None:
            raise TaskResultDoesNotExist(result_id)
        try:
            declaration = Declaration.by_definition.get(registry.find(row.name))
        except UnknownTask as error:
            raise TaskResultDoesNotExist(f"{result_id}: {error}") from None
        if declaration is None:
            raise TaskResultDoesNotExist(f"{result_id}: {row.name} is not made with @task.")
        return declaration.on(StoredOptions.decode(row.terms).backend).caller.results.of_row(row)

    def check(self, **kwargs: object) -> list[checks.CheckMessage]:
        try:
            self.defaults()
        except ImproperlyConfigured as error:
            return [checks.Error(str(error), id="bgtasks.E020")]
        return []

    def declare(self, task: DjangoTask, extras: Mapping[str, object]) -> Declaration:
        """Register the task's function, unless it is already."""
        if (known := Declaration.by_function.get(task.func)) is None:
            return Declaration(task, self, extras, is_own=True)
        if task.takes_context != known.task.takes_context or extras not in ({}, known.extras):
            raise InvalidTask(
                f"{task.module_path} is already a task, with other options. "
                "Write a second function that calls it."
            )
        return known

    @staticmethod
    def adopt_tasks() -> None:
        """Register the imported tasks of other backends, which `using(backend=...)` sends here.

        Django keeps no list of tasks, and a worker never imports a path that a row names. So the
        only way to find them is to look through the modules that are already imported.
        """
        # On Django 6, a backend of the backport's has a task class that is not Django's.
        kinds: tuple[type, ...] = (framework.Task, *(b.task_class for b in task_backends.all()))
        modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
        for module in modules:
            for value in list(vars(module).values()):
                # `isinstance` would set up each lazy object that it meets.
                if issubclass(type(value), kinds):
                    # Its own backend may accept it. Sending it here raises this in the caller.
                    with suppress(TypeError, InvalidTask):
                        _first_backend().declare(value, {})


def _first_backend() -> Backend:
    """Return the backend that registers the tasks of others, which every process must agree on."""
    return next(each for each in task_backends.all() if isinstance(each, Backend))
