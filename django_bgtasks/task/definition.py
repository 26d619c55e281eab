"""Holds what is known of a task: its function, its signature and its options."""

import inspect
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NoReturn

from django_bgtasks import options, registry, validators
from django_bgtasks.codec.secrets import MASK, looks_secret
from django_bgtasks.conf import settings
from django_bgtasks.exceptions import InvalidOption
from django_bgtasks.scheduling import backoff
from django_bgtasks.scheduling.durations import to_seconds
from django_bgtasks.store.calls import EnqueueOptions, StoredOptions
from django_bgtasks.task import callables, keys

_MOST_SHAPES = 1000


class ResolvedOptions(SimpleNamespace):
    """Has an attribute for each option of the decorator, with the defaults filled in."""

    def retry_delay(self, failures: int) -> float:
        if callable(self.backoff):
            return to_seconds(self.backoff(failures), "What `backoff` returns")
        return backoff.retry_delay(self.backoff, failures)


class Definition:
    """A task's callable, with its name, its signature and the options of its decorator."""

    # The decorated object, as the project's code sees it.
    task: Any
    # What is left of the declaration until the module or the class around it is complete.
    deferred: Callable[[], None] | None = None
    # If so, its signature may lose its first parameter when its class is found.
    may_be_method = False
    # Why it may not be enqueued, once a later function has taken its name.
    retired: str | None = None
    # Finds the same function under the options of another alias in `TASKS`.
    for_backend: Callable[[str], "Definition"] | None = None

    def __init__(
        self,
        function: callables.Function,
        given: Mapping[str, object],
        body: callables.Function | None = None,
    ) -> None:
        """If there is a `body`, a worker calls that, with the arguments meant for `function`."""
        if not callable(function):
            raise TypeError(
                f"@background_task decorates a function, not {function!r}. "
                'Its options are keywords, as in @background_task(queue_name="mail").'
            )
        self.original = function
        namesake = callables.namesake(function)
        self.module: str = getattr(namesake, "__module__", None) or "builtins"
        self.qualname: str = namesake.__qualname__
        self.path = f"{self.module}.{self.qualname}"
        self.declared = validators.clean(given, options.DECORATOR, self.path)
        self.name: str = self.declared.get("name") or validators.task_name(self.path, "The name")
        self.is_atomic: bool = self.declared.get("atomic", False)
        self.is_rated = self.declared.get("rate") is not None
        self.function = body or callables.for_worker(function, may_await=not self.is_atomic)
        self.is_async = callables.is_async(self.function)
        self.read_signature(function)
        self._check_function()

    @property
    def location(self) -> str:
        """The file and line of the function, or else its module."""
        code = getattr(inspect.unwrap(callables.namesake(self.original)), "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else self.module

    def finish_declaring(self) -> None:
        """Do the deferred part of the declaration. If that raises, it does so each time."""
        if (deferred := self.deferred) is not None:
            deferred()
            self.deferred = None

    def retire(self, reason: str) -> None:
        """Refuse further calls, for which a worker would run another function."""
        self.retired = reason
        self.forget_resolved()

    def read_signature(self, function: callables.Function) -> None:
        """Take the parameters from `function`. See `callables.signatures` for why there are two."""
        self.accepted, self.signature = callables.signatures(function)
        self.is_signature_certain = self.signature is self.accepted
        self.defaults = {name: each.default for name, each in self.signature.parameters.items()}
        # Calls known to fit: a count of positional arguments, or that and the keywords.
        self.checked_call_shapes: set[object] = set()
        # Whether each argument of a call that fits goes to one parameter, by its place or name.
        self._is_simple = self.is_signature_certain and not any(
            each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            for each in self.signature.parameters.values()
        )
        self.check_options({})

    @cached_property
    def resolved(self) -> ResolvedOptions:
        """The decorator's options, over the settings, over the defaults."""
        defaults = {
            name: getattr(settings, name.upper()) if option.setting else option.default
            for name, option in options.DECORATOR.items()
        }
        if self.declared.get("on_crash") == "fail":
            defaults["retries"] = 0
        return ResolvedOptions(**defaults | self.declared)

    def forget_resolved(self) -> None:
        """Make every `BackgroundTask` of this definition work out its options again."""
        vars(self).pop("resolved", None)

    def options_for(self, stored: StoredOptions) -> ResolvedOptions:
        """Return the options for running one task: those stored with it, over `resolved`."""
        resolved = self.resolved
        if stored.backend is not None and self.for_backend is not None:
            resolved = self.for_backend(stored.backend).resolved
        given = {k: v for k in options.STORED if (v := getattr(stored, k)) is not None}
        return ResolvedOptions(**vars(resolved) | given)

    def retries_for(self, stored: StoredOptions) -> int:
        return int(self.options_for(stored).retries)

    def enqueue_options(
        self, using: Mapping[str, Any], hook_of: tuple[str, ...] = ()
    ) -> EnqueueOptions:
        """Combine the settings, the decorator's options and the validated ones of `using()`."""
        resolved = self.resolved
        rates = resolved.rate or ()
        # No two calls of a hook are equal, as each has its own task for an argument.
        debounce = None if hook_of else self.debounce_for(using)
        run_after = debounce or using.get("run_after")
        return EnqueueOptions(
            name=self.name,
            queue_name=using.get("queue_name", resolved.queue_name),
            priority=using.get("priority", resolved.priority),
            keep=resolved.keep,
            stored=StoredOptions.from_using(
                using,
                debounce=debounce,
                debounce_max=debounce and using.get("debounce_max", resolved.debounce_max),
                fail_on_crash=resolved.on_crash == "fail",
                on_failure=self._hook("on_failure", using, hook_of),
                on_end=self._hook("on_end", using, hook_of),
                subclass=using.get("subclass"),
                backend=using.get("backend"),
            ),
            concurrency=self.declared.get("concurrency"),
            rate=rates[0] if rates else None,
            more_rates=rates[1:],
            limit_name=resolved.limit_name,
            # A hook is enqueued with no task code at hand to fill in a template.
            is_fair=bool(using.get("fair_key", resolved.fair_key)) and not hook_of,
            run_after=run_after,
            expires=using.get("expires", _expiry(run_after, resolved.expires)),
            depends_on=using.get("depends_on") or (),
            title=using.get("title") or None,
            description=using.get("description") or None,
            ref=using.get("ref"),
        )

    def debounce_for(self, using: Mapping[str, Any]) -> float | None:
        """Return the seconds for which calls are debounced. One that equals no other is not."""
        declared = None if using.get("unique") is False else self.declared.get("debounce")
        debounce: float | None = using.get("debounce", declared)
        return debounce

    def merge_using(
        self, using: Mapping[str, Any], changes: Mapping[str, object]
    ) -> dict[str, object]:
        """Validate the `changes` of a call to `using()`, and lay them over the earlier options.

        In the result, an option at its default is absent, and one that is switched off is None.
        """
        cleaned = validators.clean(changes, options.USING_VALIDATORS, f"{self.name}.using()")
        merged = {**using, **cleaned}
        for name, value in cleaned.items():
            if value is None:
                del merged[name]
            elif value is False and options.USING[name].can_be_off:
                merged[name] = None
            elif name in options.HOOKS:
                self._check_hook(name, value)
        self.check_options(merged)
        if _expires_before_start(merged.get("run_after"), merged.get("expires")):
            self._refuse(
                "expires",
                "expires is not later than run_after, so the task could never run. "
                "A duration counts from the enqueue, not from run_after: add the wait to it.",
            )
        return merged

    def check_options(self, using: Mapping[str, Any]) -> None:
        """Refuse options that are each fine alone, but not together or not for this function."""
        merged = {**self.declared, **using}
        names = self.signature.parameters if self.is_signature_certain else None
        for option in ("unique", "limit_key", "fair_key"):
            if isinstance(template := merged.get(option), str):
                keys.check(template, names, option, self.name)
        for option in ("limit_key", "limit_name"):
            if merged.get(option) and not (merged.get("concurrency") or merged.get("rate")):
                self._refuse(option, f"{option} needs `concurrency` or `rate` on the decorator.")
        if merged.get("unique") and merged.get("depends_on"):
            self._refuse(
                "unique",
                "unique cannot be combined with depends_on, as a duplicate that is already "
                "waiting would not wait for these tasks. Pass unique=False.",
            )
        self._check_debounce(using)

    def check_is_outermost(self) -> None:
        """Refuse a decorator above `@background_task`, once the module holds what that made."""
        value = callables.globals_of(self.module).get(self.qualname)
        callables.refuse_if_wrapped(self.task, value, self.path)

    def check_schedule(self) -> None:
        """Refuse `cron` or `every` on a function that needs arguments."""
        try:
            self.accepted.bind()
        except TypeError as error:
            for rule in filter(self.declared.get, ("cron", "every")):
                self._refuse(
                    rule,
                    f"{rule} calls it with no arguments, but it is {error}. Give that a default, "
                    'or declare the schedule with its `args` in BGTASKS["SCHEDULES"].',
                )

    def arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
        """Return a call's arguments by parameter, defaults included, or raise `TypeError`."""
        try:
            bound = self.accepted.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"This call does not fit {self._masked_signature()}: {error}") from None
        if not self.is_signature_certain:
            try:
                bound = self.signature.bind(*args, **kwargs)
            except TypeError:
                # A wrapper adds or consumes some, so only the keywords have names for sure.
                return {f"[{index}]": value for index, value in enumerate(args)} | dict(kwargs)
        bound.apply_defaults()
        return bound.arguments

    def checked_arguments(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> dict[str, Any]:
        """Do what `arguments` does, in a fraction of the time, for a call that is known to fit."""
        if not self._is_simple:
            return self.arguments(args, kwargs)
        return {**self.defaults, **dict(zip(self.defaults, args, strict=False)), **kwargs}

    def possible_parameters(
        self, count: int, keywords: Collection[str]
    ) -> list[list[inspect.Parameter]]:
        """List the parameters that each of `count` positional arguments may reach, likeliest first.

        There are several where a wrapper may have added or consumed arguments before them.
        """
        parameters = self.signature.parameters.values()
        named = [each for each in parameters if each.kind in callables.POSITIONAL]
        rest = [each for each in parameters if each.kind is each.VAR_POSITIONAL]
        if self.is_signature_certain:
            added = consumed = 0
        else:
            named = [each for each in named if each.name not in keywords]
            added = len(named) if rest else len(named) - count
            consumed = max(0, count - sum(each.default is each.empty for each in named))
        if count > len(named) and not rest:
            return [[]] * count
        slots = named + rest * (count + added)
        return [slots[i : i + added + 1] + slots[max(0, i - consumed) : i] for i in range(count)]

    def check_call(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        """Raise `TypeError` if the arguments do not fit the function."""
        shape = (len(args), *kwargs) if kwargs else len(args)
        if shape not in self.checked_call_shapes:
            try:
                self.arguments(args, kwargs)
            except TypeError as error:
                for name in kwargs:
                    if name in options.USING and name not in self.signature.parameters:
                        fix = f"Options go before the call: .using({name}=...).enqueue(...)."
                        raise TypeError(f"{error}. {fix}") from None
                raise
            if len(self.checked_call_shapes) < _MOST_SHAPES:
                self.checked_call_shapes.add(shape)

    def parameter_name(self, argument: int | str) -> str:
        """Return the name of the parameter that a position or a keyword reaches."""
        if isinstance(argument, str):
            return argument
        for index, parameter in enumerate(self.signature.parameters.values()):
            if parameter.kind is parameter.VAR_POSITIONAL:
                return f"{parameter.name}[{argument - index}]"
            if index == argument:
                return parameter.name
        return str(argument)

    def _check_debounce(self, using: Mapping[str, Any]) -> None:
        merged = {**self.declared, **using}
        if (debounce := self.debounce_for(using)) is None:
            if (
                merged.get("debounce_max")
                and not merged.get("debounce")
                and "debounce" not in using
            ):
                self._refuse("debounce_max", "debounce_max needs `debounce`.")
            return
        if (using if "debounce" in using else merged).get("unique") is False:
            self._refuse("unique", "debounce needs `unique` to tell which calls are equal.")
        if (longest := merged.get("debounce_max") or debounce) < debounce:
            self._refuse(
                "debounce_max",
                f"debounce_max is {longest:g} s, less than debounce: {debounce:g} s.",
            )
        for option in ("run_after", "depends_on"):
            if using.get(option):
                self._refuse(
                    option,
                    f"{option} cannot be combined with debounce, as the next equal call would "
                    "undo it. Pass debounce=False.",
                )
        if _expires_before_start(debounce, using.get("expires")):
            self._refuse("expires", "expires is not longer than debounce, so it could never run.")

    def _hook(
        self, option: str, using: Mapping[str, Any], hook_of: tuple[str, ...]
    ) -> EnqueueOptions | None:
        name = using.get(option, self.declared.get(option))
        # Hooks that name each other would otherwise enqueue each other for ever.
        if name is None or self.name in hook_of:
            return None
        return self._find_hook(option, name).enqueue_options({}, (*hook_of, self.name))

    def _find_hook(self, option: str, name: str) -> "Definition":
        hook = registry.find(name)
        try:
            hook.check_call([None], {})
        except TypeError:
            self._refuse(option, f"{option}'s {name} must take one argument, the Task.")
        return hook

    def _check_hook(self, option: str, name: str) -> None:
        """Check a hook now if it is declared already. Any other is checked at the first enqueue."""
        if (hook := registry.by_name.get(name)) is not None and not hook.may_be_method:
            self._find_hook(option, name)

    def _check_function(self) -> None:
        if callables.is_generator(self.original):
            raise TypeError(f"{self.path} is a generator, so calling it would run nothing.")
        if inspect.isclass(self.original) or self.name.endswith("<lambda>"):
            raise TypeError(f"@background_task needs a function made with `def`, not {self.path}.")
        if self.is_atomic and self.is_async:
            self._refuse(
                "atomic", "atomic=True needs a plain `def`: Django has no async transactions."
            )
        if self.declared.get("cron") and self.declared.get("every"):
            self._refuse("every", "give either cron or every, not both.")
        for option in options.HOOKS:
            self._check_hook(option, self.declared.get(option, ""))

    def _masked_signature(self) -> str:
        # A `partial` makes defaults of its keywords, which may be secrets.
        parameters = [
            each.replace(default=MASK)
            if each.default is not each.empty and looks_secret(each.name)
            else each
            for each in self.accepted.parameters.values()
        ]
        return f"{self.name}{self.accepted.replace(parameters=parameters)}"

    def _refuse(self, option: str, reason: str) -> NoReturn:
        raise InvalidOption(f"{self.name}: {reason}", option)


def _expiry(run_after: datetime | float | None, seconds: float | None) -> datetime | float | None:
    """Count the decorator's `expires` from when a call is due, so that a delay cannot use it up."""
    if seconds is None or run_after is None:
        return seconds
    if not isinstance(run_after, datetime):
        return run_after + seconds
    is_due = run_after.timestamp() <= time.time()
    return seconds if is_due else run_after.astimezone(UTC) + timedelta(seconds=seconds)


def _expires_before_start(
    run_after: datetime | float | None, expires: datetime | float | None
) -> bool:
    if run_after is None or expires is None:
        return False
    if isinstance(expires, datetime):
        # A delay may run past a fixed deadline. The task then expires, as its caller intended.
        return isinstance(run_after, datetime) and expires.timestamp() <= run_after.timestamp()
    wait = run_after.timestamp() - time.time() if isinstance(run_after, datetime) else run_after
    return wait > 0 and expires <= wait
