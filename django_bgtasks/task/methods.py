"""Tasks that are declared in a class: models' methods, class methods and static methods."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial, wraps
from types import MethodType
from typing import TYPE_CHECKING, Any, Self, Unpack

from django.db.models import Model

from django_bgtasks import codec, registry
from django_bgtasks.codec.tags import dotted_path
from django_bgtasks.exceptions import InvalidOption, Undecodable
from django_bgtasks.store.attempt import current_attempt
from django_bgtasks.store.calls import Call, StoredOptions
from django_bgtasks.task import callables, origins
from django_bgtasks.task.definition import Definition
from django_bgtasks.task.wrapper import BackgroundTask, UsingOptions

if TYPE_CHECKING:
    from django_bgtasks.models import Task

_METHOD_KINDS = (staticmethod, classmethod)


class ModelMethod(BackgroundTask[..., Any]):
    """A method as its class has it. Its first argument is the instance, which travels by key."""

    def __init__(self, definition: Definition, using: Mapping[str, Any], owner: type) -> None:
        super().__init__(definition, using)
        self._owner = owner
        first, *rest = definition.signature.parameters.values()
        self._first = first.name
        if first.kind in callables.POSITIONAL:
            # So that the API and the command line fetch the instance by its key.
            parameters = [first.replace(annotation=owner), *rest]
            definition.signature = definition.signature.replace(parameters=parameters)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return BoundMethod(self, instance) if isinstance(instance, self._owner) else self

    def prepare(self, /, *args: Any, **kwargs: Any) -> Call:
        instance = args[0] if args else kwargs.get(self._first)
        if not (isinstance(instance, Model) and isinstance(instance, self._owner)):
            raise InvalidOption(self._advice(instance), "args")
        return super().prepare(*args, **kwargs)

    def _advice(self, instance: object) -> str:
        owner = self._owner.__name__
        if issubclass(self._owner, Model):
            return (
                f"{self.name} is a method, so this call does not fit: it needs a {owner}, not "
                f"{type(instance).__name__}. Enqueue it through an instance."
            )
        return (
            f"{self.name} is a method, and only a model's instance can travel to a worker. Make "
            f"it a @staticmethod or a @classmethod, or write a function that builds the {owner}."
        )


class BoundMethod(BackgroundTask[..., Any]):
    """A method as an instance has it."""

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

    def prepare(self, /, *args: Any, **kwargs: Any) -> Call:
        return self._method.prepare(self.instance, *args, **kwargs)

    def is_target_of(self, row: "Task") -> bool:
        arguments = self.definition.arguments(*codec.decode_call(row.payload, fetch=False))
        return codec.encode(next(iter(arguments.values()))) == codec.encode(self.instance)

    def _identity(self) -> tuple[ModelMethod, int]:
        return self._method, id(self.instance)


class ClassMethod(BackgroundTask[..., Any]):
    """A class method as one class has it. Only a subclass is stored with the call."""

    def __init__(
        self, definition: Definition, using: Mapping[str, Any], owner: type, cls: type
    ) -> None:
        self.is_bound = cls is not owner
        self._path = dotted_path(cls) if self.is_bound else None
        super().__init__(definition, {**using, "subclass": self._path})
        self.__wrapped__ = MethodType(definition.original, cls)
        self._owner, self._cls = owner, cls

    def _configure(self, using: Mapping[str, Any]) -> None:
        super()._configure(using)
        self._by_subclass: dict[type, ClassMethod] = {}

    def __get__(self, instance: object, cls: type) -> Any:
        if cls is self._cls or not issubclass(cls, self._cls):
            return self
        if cls not in self._by_subclass:
            self._by_subclass[cls] = ClassMethod(self.definition, self._using, self._owner, cls)
        return self._by_subclass[cls]

    def prepare(self, /, *args: Any, **kwargs: Any) -> Call:
        if self._path and _subclass(self._owner, self._path) is not self._cls:
            raise InvalidOption(
                f"{self.name} cannot be enqueued for {self._path}, as a later class has that name "
                "too. Give each class a name of its own."
            )
        return super().prepare(*args, **kwargs)

    def is_target_of(self, row: "Task") -> bool:
        return StoredOptions.decode(row.terms).subclass == self._path


class _ClassHook:
    """Puts the right kind of task in a class, once that class exists.

    `staticmethod` and `classmethod` do not pass `__set_name__` on to a task below them, and from
    Python 3.13 `classmethod` does not pass `__get__` on. So this goes in the class beside them.
    """

    def __init__(self) -> None:
        # Each with the type of what was decorated, which may be `staticmethod` or `classmethod`.
        self.declared: list[tuple[Definition, type]] = []

    def __set_name__(self, owner: type, name: str) -> None:
        for index, (definition, kind) in enumerate(self.declared):
            kind = _install(definition, kind, owner)
            # `dataclass(slots=True)` makes the class a second time.
            self.declared[index] = definition, kind
            definition.check_schedule()


def await_class(definition: Definition, kind: type) -> bool:
    """Return whether a class body is declaring this task, which is then bound with the class."""
    if (namespace := origins.class_namespace()) is None:
        return False
    namespace.setdefault("__bgtasks__", _ClassHook()).declared.append((definition, kind))
    return True


def _install(definition: Definition, kind: type, owner: type) -> type:
    """Replace the attributes of `owner` that hold the task. Return its kind of method."""
    held = {}
    for name, value in vars(owner).items():
        task = value.__func__ if type(value) in _METHOD_KINDS else value
        if registry.is_wrapped(definition.task, task):
            raise registry.below_a_decorator(definition)
        # `isinstance` would set up a lazy object.
        if issubclass(type(task), BackgroundTask) and task.definition is definition:
            held[name], kind = task, kind if task is value else type(value)
    build: Callable[[Mapping[str, Any]], BackgroundTask[..., Any]]
    if kind is classmethod:
        definition.read_signature(MethodType(definition.original, owner))
        definition.function = _calling_on_class(definition, owner)
        build = partial(ClassMethod, definition, owner=owner, cls=owner)
    elif held and kind is not staticmethod and _takes_instance(definition, owner):
        build = partial(ModelMethod, definition, owner=owner)
    else:
        return kind
    definition.task = build({})
    for name, task in held.items():
        # The class body may also hold what `using()` made of the task.
        changes = {option: value for option, value in task._using.items() if option != "subclass"}
        setattr(owner, name, build(changes) if changes else definition.task)
    return kind


def _takes_instance(definition: Definition, owner: type) -> bool:
    """Tell a method from a task that a class merely keeps, such as one from a factory."""
    first = next(iter(definition.signature.parameters.values()), None)
    if first is None or inspect.ismethod(definition.original):
        return False
    # A decorator without `wraps` hides the class's name.
    is_wrapper = first.kind is first.VAR_POSITIONAL and inspect.isfunction(definition.original)
    is_written_here = definition.qualname.split(".")[-2:-1] == [owner.__name__]
    return is_written_here or is_wrapper or first.name == "self"


def _calling_on_class(definition: Definition, owner: type) -> callables.Function:
    function = callables.for_worker(definition.original, may_await=not definition.is_atomic)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        attempt = current_attempt.get()
        path = StoredOptions.decode(attempt.terms).subclass if attempt else None
        if (cls := _subclass(owner, path) if path else owner) is None:
            raise Undecodable(
                f"This worker knows no subclass {path!r:.200} of {owner.__name__}. "
                "If its module is never imported, list that in BGTASKS['IMPORTS']."
            )
        return function(cls, *args, **kwargs)

    return call


def _subclass(owner: type, path: str) -> type | None:
    """Find a subclass among those that exist: a stored name imports nothing."""
    return {dotted_path(each): each for each in _descendants(owner)}.get(path)


def _descendants(cls: type) -> Iterator[type]:
    children: list[type] = cls.__subclasses__()
    for child in children:
        yield child
        yield from _descendants(child)
