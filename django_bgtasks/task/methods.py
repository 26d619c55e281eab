"""Handles tasks that are declared in a class: models' methods, class methods and static methods.

The decorator runs before the class exists, so it returns a `PendingMethod`. Once the class is
known, `_bind` puts a `ModelMethod` or a `ClassMethod` in its place.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial, wraps
from types import MethodType
from typing import TYPE_CHECKING, Any, Self, Unpack

from django.db.models import Model
from django.db.models.signals import class_prepared
from django.dispatch import receiver

from django_bgtasks import codec
from django_bgtasks.codec.tags import dotted_path
from django_bgtasks.exceptions import InvalidOption, Undecodable
from django_bgtasks.options import UsingOptions
from django_bgtasks.store.attempt import current_attempt
from django_bgtasks.store.calls import Call, StoredOptions
from django_bgtasks.task import callables
from django_bgtasks.task.definition import Definition
from django_bgtasks.task.wrapper import BackgroundTask

if TYPE_CHECKING:
    from django_bgtasks.models import Task

_Task = BackgroundTask[..., Any]


def may_be_method(definition: Definition) -> bool:
    """Whether the function was written in a class, or takes its first argument as if it was."""
    function = definition.original
    if inspect.ismethod(function) or inspect.isclass(callables.namesake(function)):
        return False
    return _class_name(definition) is not None or _takes_self(definition)


class PendingMethod(_Task):
    """A task whose class is not known yet. If it has none, or is static, it stays as it is."""

    def __init__(self, definition: Definition, kind: type) -> None:
        """`kind` is the type of what was decorated, such as `classmethod`."""
        super().__init__(definition, {})
        self._kind = kind

        @wraps(definition.function)
        def bind_and_call(*args: object, **kwargs: object) -> object:
            # A worker may import the module after it has discovered the other tasks.
            definition.finish_declaring()
            return definition.function(*args, **kwargs)

        definition.function, definition.deferred = bind_and_call, self._find_class
        definition.may_be_method = True

    def __set_name__(self, owner: type, name: str) -> None:
        definition = self.definition
        # A class may also just keep a task that its module has declared or imported.
        module = callables.globals_of(owner.__module__)
        is_global = any(each is definition.task for each in module.values())
        is_method = _takes_self(definition) and not is_global
        if is_method or _class_name(definition) == owner.__name__ or self._kind is classmethod:
            definition.deferred = None
            _bind(definition, self._kind, owner)

    def _find_class(self) -> None:
        """Search for the class, as a decorator above this one does not pass `__set_name__` on."""
        definition, class_name = self.definition, _class_name(self.definition)
        definition.check_is_outermost()
        classes = [cls for cls in _descendants(object) if class_name in (None, cls.__name__)]
        # `dataclass(slots=True)` makes a class twice, and the later one counts.
        for cls in reversed(classes):
            if class_name is not None:
                value = _unwrapped(vars(cls).get(definition.qualname.rpartition(".")[2]))
                callables.refuse_if_wrapped(self, value, definition.path)
            if definition in _class_methods(cls):
                return _bind(definition, classmethod, cls)
        _bind(definition, staticmethod, object)

    def prepare(self, /, *args: object, **kwargs: object) -> Call:
        self.definition.finish_declaring()
        bound = self.definition.task
        if isinstance(bound, ClassMethod) and bound.owner.__subclasses__():
            raise InvalidOption(
                f"{self.name} cannot tell whether it was called on {bound.owner.__name__} or on a "
                "subclass. Put @background_task above @classmethod."
            )
        return super().prepare(*args, **kwargs)


class _Method(_Task):
    """The base of the tasks that belong to the class `owner`."""

    owner: type

    def __set_name__(self, owner: type, name: str) -> None:
        # `dataclass(slots=True)` makes the class a second time.
        if (owner.__module__, owner.__name__) == (self.owner.__module__, self.owner.__name__):
            _bind(self.definition, classmethod if isinstance(self, ClassMethod) else object, owner)


class ModelMethod(_Method):
    """An unbound method. Its first argument is a model instance, which is stored by its key."""

    def __init__(self, definition: Definition, using: Mapping[str, object], owner: type) -> None:
        super().__init__(definition, using)
        self.owner = owner
        first, *rest = definition.signature.parameters.values()
        self._first = first.name
        if first.kind in callables.POSITIONAL:
            # So that the API and the command line fetch the instance by its key.
            parameters = [first.replace(annotation=owner), *rest]
            definition.signature = definition.signature.replace(parameters=parameters)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return BoundMethod(self, instance) if isinstance(instance, self.owner) else self

    def prepare(self, /, *args: object, **kwargs: object) -> Call:
        instance = args[0] if args else kwargs.get(self._first)
        if not (isinstance(instance, Model) and isinstance(instance, self.owner)):
            raise InvalidOption(self._advice(instance), "args")
        return super().prepare(*args, **kwargs)

    def _advice(self, instance: object) -> str:
        owner = self.owner.__name__
        if issubclass(self.owner, Model):
            return (
                f"{self.name} is a method, so this call does not fit: it needs a {owner}, not "
                f"{type(instance).__name__}. Enqueue it through an instance."
            )
        return (
            f"{self.name} is a method, and only a model's instance can be sent to a worker. Make "
            f"it a @staticmethod or a @classmethod, or write a function that builds the {owner}."
        )


class BoundMethod(_Task):
    """A method that is bound to an instance, which it adds to each call."""

    is_bound = True

    def __init__(self, method: ModelMethod, instance: object) -> None:
        self.__dict__ = method.__dict__.copy()
        self._method, self.instance = method, instance
        self.__wrapped__ = MethodType(method.__wrapped__, instance)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoundMethod) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def using(self, **changes: Unpack[UsingOptions]) -> Self:
        return type(self)(self._method.using(**changes), self.instance)

    def prepare(self, /, *args: object, **kwargs: object) -> Call:
        return self._method.prepare(self.instance, *args, **kwargs)

    def is_target_of(self, row: "Task") -> bool:
        arguments = self.definition.arguments(*codec.decode_call(row.payload, fetch=False))
        return codec.encode(next(iter(arguments.values()))) == codec.encode(self.instance)

    def _identity(self) -> tuple[ModelMethod, int]:
        return self._method, id(self.instance)


class ClassMethod(_Method):
    """A class method that is bound to `cls`. If that is a subclass, its path is stored."""

    def __init__(
        self, definition: Definition, using: Mapping[str, object], owner: type, cls: type
    ) -> None:
        self.is_bound = cls is not owner
        self._path = dotted_path(cls) if self.is_bound else None
        super().__init__(definition, {**using, "subclass": self._path})
        self.__wrapped__ = MethodType(definition.original, cls)
        self.owner, self._cls = owner, cls

    def _configure(self, using: Mapping[str, object]) -> None:
        super()._configure(using)
        self._by_subclass: dict[type, ClassMethod] = {}

    def __get__(self, instance: object, cls: type) -> Any:
        if cls is self._cls or not issubclass(cls, self._cls):
            return self
        if cls not in self._by_subclass:
            self._by_subclass[cls] = ClassMethod(self.definition, self._using, self.owner, cls)
        return self._by_subclass[cls]

    def prepare(self, /, *args: object, **kwargs: object) -> Call:
        if self._path and _subclass(self.owner, self._path) is not self._cls:
            raise InvalidOption(
                f"{self.name} cannot be enqueued for {self._path}, as a later class has that name "
                "too. Give each class a name of its own."
            )
        return super().prepare(*args, **kwargs)

    def is_target_of(self, row: "Task") -> bool:
        return StoredOptions.decode(row.terms).subclass == self._path


def _bind(definition: Definition, kind: type, owner: type) -> None:
    """Replace the attributes of `owner` that hold the task with the right kind of method."""
    function = callables.for_worker(definition.original, may_await=not definition.is_atomic)
    definition.function = _calling_on_class(function, owner) if kind is classmethod else function
    build: Callable[[Mapping[str, object]], _Task] | None = None
    if kind is classmethod:
        definition.read_signature(MethodType(definition.original, owner))
        build = partial(ClassMethod, definition, owner=owner, cls=owner)
    elif kind is not staticmethod and definition.signature.parameters:
        build = partial(ModelMethod, definition, owner=owner)
    if build is not None:
        definition.task = build({})
        for name, value in list(vars(owner).items()):
            # `isinstance` would set up a lazy object.
            task = _unwrapped(value)
            if issubclass(type(task), BackgroundTask) and task.definition is definition:
                # The class body may also hold what `using()` made of the task.
                using = {key: each for key, each in task._using.items() if key != "subclass"}
                setattr(owner, name, build(using) if using else definition.task)
    definition.check_schedule()


@receiver(class_prepared)
def _bind_class_methods(sender: type, **kwargs: object) -> None:
    """Bind a model's class methods at once, so that a call through a subclass is never refused."""
    for cls in sender.__mro__:
        for definition in _class_methods(cls):
            definition.deferred = None
            _bind(definition, classmethod, cls)


def _class_methods(cls: type) -> list[Definition]:
    """Return the unbound tasks that have `@classmethod` above them in `cls`."""
    functions = [each.__func__ for each in list(vars(cls).values()) if type(each) is classmethod]
    return [each.definition for each in functions if type(each) is PendingMethod]


def _class_name(definition: Definition) -> str | None:
    """Return the name of the class in which the function was written."""
    name = definition.qualname.rpartition(".")[0].rpartition(".")[2]
    return None if name in ("", "<locals>") else name


def _takes_self(definition: Definition) -> bool:
    if (first := next(iter(definition.signature.parameters.values()), None)) is None:
        return False
    # A decorator without `wraps` hides both the name of the class and the parameters.
    is_wrapper = first.kind is first.VAR_POSITIONAL and "<locals>" in definition.qualname
    return is_wrapper or first.name in ("self", "cls")


def _unwrapped(value: Any) -> Any:
    return value.__func__ if type(value) in (staticmethod, classmethod) else value


def _calling_on_class(function: callables.Function, owner: type) -> callables.Function:
    """Return a function that calls `function` with the class that the running task stored."""

    @wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        attempt = current_attempt.get()
        path = attempt.stored.subclass if attempt else None
        if (cls := _subclass(owner, path) if path else owner) is None:
            raise Undecodable(
                f"This worker knows no subclass {path!r:.200} of {owner.__name__}. "
                "If its module is never imported, list that in BGTASKS['IMPORTS']."
            )
        return function(cls, *args, **kwargs)

    return call


def _subclass(owner: type, path: str) -> type | None:
    """Find a subclass among those that exist. A stored path must never cause an import."""
    return {dotted_path(each): each for each in _descendants(owner)}.get(path)


def _descendants(cls: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(cls)
    for child in children:
        yield child
        yield from _descendants(child)
